"""Which of the folders above a file is its class."""

from dataclasses import dataclass, field

from dsio.errors import OptionError
from dsio.sources.splits import is_container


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
    doubt: str | None = None  # why another level could be meant


def _at_depth(paths: dict[str, list[str]], depth: int) -> Labels:
    shallow = [folder for folder, parts in paths.items() if len(parts) < depth]
    if len(shallow) == len(paths):
        raise OptionError(f"--label-depth is {depth}, and no media lies in so many folders below its split")
    warnings = [f"media that lies in fewer than {depth} folders, as in {shallow[0]!r}, has no label"] if shallow else []
    return Labels(
        {folder: parts[depth - 1] if len(parts) >= depth else None for folder, parts in paths.items()}, warnings
    )


def _last_telling(parts: list[str]) -> str | None:
    return next((part for part in reversed(parts) if not is_container(part)), None)


def choose_labels(paths: dict[str, list[str]], depth: int | None) -> Labels:
    """Take the last level that tells files apart and is more than a container, such as `images` or `part1`.

    `paths` has the parts of each folder that lie below its split.
    """
    if depth:
        return _at_depth(paths, depth)
    outer = {folder: parts for folder, parts in paths.items() if parts}

    def names(level: int) -> set[str]:
        """Counted from the files upwards."""
        return {parts[-1 - level] for parts in outer.values() if level < len(parts)}

    levels = range(max(map(len, outer.values()), default=0))
    telling = [level for level in levels if not all(map(is_container, names(level)))]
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
    are_uneven = len(set(map(len, outer.values()))) > 1
    depths = {sum(not is_container(part) for part in parts) for parts in outer.values()} - {0}
    if len(depths) > 1 if are_uneven else len(varying) > 1:
        example = max(sorted(outer), key=lambda folder: len(outer[folder]))
        return Labels(by_folder, doubt=f"several levels of folders could be the classes, as in {example}")
    return Labels(by_folder)
