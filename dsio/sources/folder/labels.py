"""Chooses which level of folders above a file gives its class label."""

from dataclasses import dataclass, field
from itertools import filterfalse

from dsio.errors import OptionError
from dsio.sources.splits import is_container


def parts_below_split(folder: str, has_splits: bool) -> list[str]:
    return [part for part in folder.split("/") if part not in ("", ".")][has_splits:]


def last_folder(folder: str, has_splits: bool) -> str | None:
    """Return the name of the innermost folder below the split, which is usually the class, or None."""
    return next(reversed(parts_below_split(folder, has_splits)), None)


@dataclass(frozen=True)
class Labels:
    """Maps each folder that contains media to its class."""

    by_folder: dict[str, str | None]
    warnings: list[str] = field(default_factory=list)
    ambiguity: str | None = None  # set if another level could also be the class


def _at_depth(paths: dict[str, list[str]], depth: int) -> Labels:
    shallow = [folder for folder, parts in paths.items() if len(parts) < depth]
    if len(shallow) == len(paths):
        raise OptionError(f"--label-depth is {depth}, and no media lies in so many folders below its split")
    warnings = [f"media that lies in fewer than {depth} folders, as in {shallow[0]!r}, has no label"] if shallow else []
    by_folder = {folder: parts[depth - 1] if len(parts) >= depth else None for folder, parts in paths.items()}
    return Labels(by_folder, warnings)


def choose_labels(paths: dict[str, list[str]], depth: int | None) -> Labels:
    """Choose each folder's class: the innermost level whose names vary and are not generic, as `images` is.

    `paths` has each folder's path components below its split. `depth` (`--label-depth`) forces a level, from the top.
    """
    if depth:
        return _at_depth(paths, depth)
    nested = {folder: parts for folder, parts in paths.items() if parts}

    def names(level: int) -> set[str]:
        """Return the folder names at this level, counted upwards from the files."""
        return {parts[-1 - level] for parts in nested.values() if level < len(parts)}

    levels = range(max(map(len, nested.values()), default=0))
    meaningful = [level for level in levels if not all(map(is_container, names(level)))]
    if not meaningful:
        shown = " and ".join(sorted(names(0))[:2])
        warnings = [f"folders such as {shown} are not taken for classes; --label-depth {len(levels)} makes them so"]
        return Labels(dict.fromkeys(paths), warnings if len(names(0)) > 1 else [])
    varying = [level for level in meaningful if len(names(level)) > 1]
    level = (varying or meaningful)[0]
    has_other_depths = any(len(parts) <= level for parts in nested.values())
    by_folder = dict.fromkeys(paths) | {
        folder: next(filterfalse(is_container, parts[::-1]), None) if has_other_depths else parts[-1 - level]
        for folder, parts in nested.items()
    }
    are_uneven = len(set(map(len, nested.values()))) > 1
    depths = {sum(not is_container(part) for part in parts) for parts in nested.values()} - {0}
    if len(depths) > 1 if are_uneven else len(varying) > 1:
        example = max(sorted(nested), key=lambda folder: len(nested[folder]))
        return Labels(by_folder, ambiguity=f"several levels of folders could be the classes, as in {example}")
    return Labels(by_folder)
