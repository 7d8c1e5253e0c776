"""Provides the public function `push`, and the code that it shares with the `push_to_hub` methods."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from dsio.api.datasets.interop import import_optional
from dsio.api.display import progress_for
from dsio.errors import OptionError, no_such_split
from dsio.options import Options
from dsio.options.commands import PushArguments, options_of
from dsio.options.engine import EngineOptions
from dsio.options.parsers import column_names
from dsio.options.write import WriteOptions
from dsio.runtime.report import Report
from dsio.sources.file_feed import Location
from dsio.storage import Folder, Storage
from dsio.table.opening import Split, open_dataset

_HUGGING_FACE_NAMES = {
    "private": "a new repository is private unless you give public=True",
    "config_name": "give config",
    "max_shard_size": "give shard_size",
}


class PushToHubArguments(PushArguments, total=False):
    """Declares the keyword arguments of `push_to_hub`, which `push` documents."""

    config: str | None
    public: bool
    squash_history: bool
    repeat_media: bool
    publish_as_is: str | Sequence[str] | None
    token: str | None
    progress: bool


def _parsed(options: Mapping[str, Any]) -> Options:
    for name in options.keys() & _HUGGING_FACE_NAMES.keys():
        raise OptionError(f"push has no option {name!r}; {_HUGGING_FACE_NAMES[name]}")
    return Options.parse_for("push", options_of(PushArguments), options)


def columns_published_as_is(value: str | Sequence[str] | None) -> tuple[str, ...]:
    """Return the columns that the argument `publish_as_is` names."""
    if (names := column_names(value) if value else ()) is None:
        raise OptionError(f"--publish-as-is takes the names of columns, not {value!r}")
    return names


def push_splits(
    splits: dict[str, Split],
    source: Storage,
    repo: str,
    *,
    config: str | None = None,
    public: bool = False,
    squash_history: bool = False,
    repeat_media: bool = False,
    publish_as_is: str | Sequence[str] | None = None,
    token: str | None = None,
    progress: bool = False,
    **options: Unpack[PushArguments],
) -> Report:
    """Push these splits, whose media `source` reaches. `PushRequest` and `push` describe the other arguments."""
    import_optional("huggingface_hub", "hub")
    from dsio.ops.export.hub.record import DEFAULT_CONFIG
    from dsio.ops.push import command
    from dsio.ops.push.client import HubClient
    from dsio.ops.push.request import PushRequest

    parsed = _parsed(options)
    for name, value in {"public": public, "squash_history": squash_history}.items():
        if not isinstance(value, bool | None):  # The text "false" would count as true, and neither can be undone.
            raise OptionError(f"{name} takes True or False, not {value!r}")
    if not splits:
        raise OptionError("there is no split to push")
    if parsed.split and parsed.split not in splits:
        raise no_such_split(parsed.split, splits)
    request = PushRequest(
        config=DEFAULT_CONFIG if config is None else config,
        is_public=public,
        squashes_history=squash_history,
        repeats_media=repeat_media,
        published_as_is=columns_published_as_is(publish_as_is),
        keeps_other_splits=bool(parsed.split),
    )
    if given := parsed.source_options or parsed.storage_options:
        source = Storage(given)
    chosen = {name: replace(split, name=name) for name, split in splits.items() if parsed.split in (None, name)}
    client, writing, engine = HubClient.of(repo, token), parsed.group(WriteOptions), parsed.group(EngineOptions)
    with progress_for(progress) as shown:
        return command.push(chosen, source, client, request, writing=writing, engine=engine, progress=shown)


def push(
    path: Location,
    repo: str,
    *,
    config: str | None = None,
    version: int | str | None = None,
    public: bool = False,
    squash_history: bool = False,
    repeat_media: bool = False,
    publish_as_is: str | Sequence[str] | None = None,
    token: str | None = None,
    progress: bool = False,
    **options: Unpack[PushArguments],
) -> Report:
    """Upload a dataset to the Hugging Face Hub. To resume, or to upload what has changed since, call this again.

    Args:
        path: The dataset's folder or URL, which is only read.
        repo: The repository, as "USER/NAME". It is created if it does not exist.
        config: The config to write. The default is "default". The repository's other configs stay as they are.
        version: A version number or a tag. The default is the newest version.
        public: Whether a new repository is public, and whether a config may be added to one that is public already.
        squash_history: Whether to erase the repository's history afterwards, and with it any deleted rows.
        repeat_media: Whether to store a copy in each row of a media file that many rows share, instead of refusing.
        publish_as_is: The columns whose text may have local paths, buckets or secrets, which dsio otherwise refuses.
        token: A token that may write. The default is `HF_TOKEN`, or else the token of `hf auth login`.
        progress: Whether to show progress on stderr.
        **options: Options such as `dry_run`, `shard_size` and `engine`. With `split`, only that split is replaced.
            `storage_options` apply to the dataset, and `source_options` to the media files that it references.
    """
    folder = Folder.at(path, _parsed(options).storage_options)
    return push_splits(
        open_dataset(folder, version).splits,
        Storage(),
        repo,
        config=config,
        public=public,
        squash_history=squash_history,
        repeat_media=repeat_media,
        publish_as_is=publish_as_is,
        token=token,
        progress=progress,
        **options,
    )
