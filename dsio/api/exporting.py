"""Defines `export`, which writes a stored dataset in another tool's format."""

from collections.abc import Sequence
from typing import Unpack

from dsio.api.datasets.pushing import columns_published_as_is
from dsio.api.display import progress_for
from dsio.errors import OptionError
from dsio.ops.export import DEFAULT_EXPORTER, EXPORTERS, YOLO_TASKS, command
from dsio.options import Options
from dsio.options.commands import ExportArguments, options_of
from dsio.options.engine import EngineOptions
from dsio.options.write import WriteOptions
from dsio.runtime.report import Report
from dsio.sources.file_feed import Location
from dsio.storage import Folder
from dsio.table.opening import open_dataset


def export(
    path: Location,
    out: Location,
    *,
    format: str = DEFAULT_EXPORTER,
    task: str | None = None,
    version: int | str | None = None,
    overwrite: bool = False,
    repeat_media: bool = False,
    publish_as_is: str | Sequence[str] | None = None,
    progress: bool = False,
    **options: Unpack[ExportArguments],
) -> Report:
    """Write one version of a dataset in another tool's format. To resume an export, call this again.

    Args:
        path: The dataset's folder or URL.
        out: An empty folder or URL for the export.
        format: "webdataset" for tars, "coco" or "yolo" for pictures with shapes, "lerobot" for LeRobot 3.0, or
            "hub" for a repository of the Hugging Face Hub.
        task: What YOLO's labels contain: "detect" for boxes, "segment" for polygons, or "pose" for keypoints. By
            default, this follows from the shapes that every object has.
        version: A version number or a tag. The default is the newest version.
        overwrite: Whether to replace an earlier export in `out`.
        repeat_media: Whether "hub" stores a copy in each row of a media file that many rows share, instead of refusing.
        publish_as_is: The columns whose text may have local paths, buckets or secrets, which "hub" otherwise refuses.
        progress: Whether to show progress on stderr.
        **options: Options such as `shard_size`, `split` and `engine`. `storage_options` apply to `out`, and to the
            dataset too unless `source_options` are given.
    """
    if format not in EXPORTERS:
        formats = ", ".join(EXPORTERS)
        raise OptionError(f"export writes one of {formats}, not {format!r}; for Arrow or Parquet, use dsio convert")
    if task is not None and format != "yolo":
        raise OptionError("--task chooses the kind of YOLO labels, so it needs --format yolo")
    if task not in (None, *YOLO_TASKS):
        raise OptionError(f"--task takes one of {', '.join(YOLO_TASKS)}, not {task!r}")
    if (repeat_media or publish_as_is) and format != "hub":
        raise OptionError(f"{'--repeat-media' if repeat_media else '--publish-as-is'} goes only with --format hub")
    if overwrite:
        options["mode"] = "overwrite"
    parsed = Options.parse_for("export", options_of(ExportArguments), options)
    folder = Folder.at(path, parsed.source_options or parsed.storage_options)
    with progress_for(progress) as shown:
        return command.export(
            open_dataset(folder, version),
            folder,
            Folder.for_output(out, parsed.storage_options),
            format=format,
            split=parsed.split,
            task=task,
            repeats_media=repeat_media,
            published_as_is=columns_published_as_is(publish_as_is),
            writing=parsed.group(WriteOptions),
            engine=parsed.group(EngineOptions),
            progress=shown,
        )
