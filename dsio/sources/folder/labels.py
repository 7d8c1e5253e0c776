"""Which of the folders above a file is its class."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from dsio.errors import OptionError

_HOLDS_ANYTHING = re.compile(
    r"(images?|imgs?|jpe?gimages|pictures|photos|audios?|clips|wavs?|videos?|frames|media|files|data|raw)"
    r"|(part|chunk|shard|batch|bucket)[-_ ]?\d+",
    re.IGNORECASE,
)
_ADVICE = "--label-depth N takes the Nth folder below the split, and --drop-labels none"


def folders_of(folder: str, has_splits: bool) -> list[str]:
    """Those below the split."""
    return [part for part in folder.split("/") if part not in ("", ".")][has_splits:]


def last_folder(folder: str, has_splits: bool) -> str | None:
    """The class, in the usual case."""
    return next(reversed(folders_of(folder, has_splits)), None)


@dataclass(frozen=True)
class Labels:
    """The class of each folder that holds media."""

    by_folder: dict[str, str | None]
    warnings: list[str] = field(default_factory=list)


def _at_depth(paths: dict[str, list[str]], depth: int) -> Labels:
    shallow = [folder for folder, parts in paths.items() if len(parts) < depth]
    if len(shallow) == len(paths):
        raise OptionError(f"--label-depth is {depth}, and no media lies in so many folders below its split")
    warnings = [f"media that lies in fewer than {depth} folders, as in {shallow[0]!r}, has no label"] if shallow else []
    return Labels(
        {folder: parts[depth - 1] if len(parts) >= depth else None for folder, parts in paths.items()}, warnings
    )


def _last_telling(parts: list[str]) -> str | None:
    return next((part for part in reversed(parts) if not _HOLDS_ANYTHING.fullmatch(part)), None)


def choose_labels(folders: Collection[str], has_splits: bool, depth: int | None) -> Labels:
    """The last level of folders that tells files apart and is more than a container, such as `images` or `part1`."""
    paths = {folder: folders_of(folder, has_splits) for folder in folders}
    if depth:
        return _at_depth(paths, depth)
    outer = {folder: parts for folder, parts in paths.items() if parts}

    def names(level: int) -> set[str]:
        """Counted from the files upwards."""
        return {parts[-1 - level] for parts in outer.values() if level < len(parts)}

    levels = range(max(map(len, outer.values()), default=0))
    telling = [level for level in levels if not all(map(_HOLDS_ANYTHING.fullmatch, names(level)))]
    if not telling:
        shown = " and ".join(sorted(names(0))[:2])
        warnings = [f"folders such as {shown} are not taken for classes; --label-depth {len(levels)} makes them so"]
        return Labels(dict.fromkeys(paths), warnings if len(names(0)) > 1 else [])
    varying = [level for level in telling if len(names(level)) > 1]
    level = (varying or telling)[0]
    has_other_depths = any(len(parts) <= level for parts in outer.values())
    by_folder = {
        folder: _last_telling(parts) if has_other_depths or not parts else parts[-1 - level]
        for folder, parts in paths.items()
    }
    if len(varying) > 1 or has_other_depths:
        example = max(sorted(outer), key=lambda folder: len(outer[folder]))
        return Labels(
            by_folder,
            [f"several levels of folders could be the classes, and {example} is {by_folder[example]!r}. {_ADVICE}"],
        )
    return Labels(by_folder)
