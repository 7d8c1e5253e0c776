"""Renumbers the episodes, frames and tasks of several LeRobot sets, so that they can share one dataset.

Every set counts from 0. So a set that follows other rows, on an append or as a second source, has its
`episode_index` and `index` moved past theirs, and its `task_index` matched to theirs by the tasks' texts. The new
numbers depend only on the set and on the rows before it, so a rerun finds them again.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from dsio.batch import Batch
from dsio.errors import SourceError
from dsio.schema.types import Value
from dsio.table import source_metadata
from dsio.table.opening import Split
from dsio.table.scans.rows import Arrays, Rows, row_count

COLUMNS = ("episode_index", "index", "task_index")


def is_lerobot(split: Split) -> bool:
    """Return whether a split has stored LeRobot frames. Those from dsio 0.1 are known only by their columns."""
    features = [split.rows.shards.features.get(name) for name in (*COLUMNS, "frame_index")]
    has_columns = split.folder is not None and all(isinstance(one, Value) and "int" in one.dtype for one in features)
    return has_columns or bool(source_metadata.of_splits([split], "lerobot"))


def _integers(column: pa.Array, name: str) -> pa.Array:
    try:
        return column.cast(pa.int64())
    except pa.ArrowException:
        raise SourceError(
            f"the values of {name} are not whole numbers, so a second LeRobot set cannot continue them. "
            "Convert it into a dataset of its own"
        ) from None


@dataclass
class Numbers:
    episodes: set[int] = field(default_factory=set)
    frames: set[int] = field(default_factory=set)  # the lowest and the highest `index`
    tasks: dict[int, str | None] = field(default_factory=dict)  # with each one's text, where it is known

    def add(self, other: "Numbers") -> None:
        self.episodes |= other.episodes
        frames = self.frames | other.frames
        self.frames = {min(frames), max(frames)} if frames else frames
        self.tasks |= {number: text or self.tasks.get(number) for number, text in other.tasks.items()}

    @staticmethod
    def of_columns(columns: Mapping[str, pa.Array]) -> "Numbers":
        """Return the numbers in these columns, which have LeRobot's names. Any of them may be absent."""
        episodes, frames, tasks = (_integers(columns.get(name, pa.nulls(0)), name) for name in COLUMNS)
        numbers = tasks.drop_null().unique()
        texts = [None] * len(numbers)
        if "task" in columns and pa.types.is_string(columns["task"].type):
            texts = columns["task"].take(pc.index_in(numbers, tasks)).to_pylist()
        return Numbers(
            set(episodes.drop_null().unique().to_pylist()),
            set(pc.min_max(frames).as_py().values()) - {None},
            dict(zip(numbers.to_pylist(), texts, strict=True)),
        )

    @staticmethod
    def stored(splits: list[Rows], rename: Mapping[str, str]) -> "Numbers":
        """Read the numbers of a dataset's rows, whose columns were renamed as `rename` says."""
        total = Numbers()
        for rows in splits:
            names = {rename.get(name, name): name for name in (*COLUMNS, "task")}
            present = [name for name in names if name in rows.features]
            for chunk in rows.with_columns(present).chunks() if present else ():
                total.add(Numbers.of_columns({names[name]: column for name, column in chunk.items()}))
        return total

    def is_subset_of(self, other: "Numbers") -> bool:
        """Return whether `other` has all these episode and task numbers, and a last frame index at least as high."""
        has_frames = max(self.frames, default=-1) <= max(other.frames, default=-1)
        return has_frames and self.episodes <= other.episodes and self.tasks.keys() <= other.tasks.keys()


class Renumbering(msgspec.Struct, frozen=True, gc=False):
    """Stores the offsets for a set's `episode_index` and `index`, and the task numbers that change."""

    episodes: int = 0
    frames: int = 0
    tasks: dict[int, int] = {}

    def of_numbers(self, own: Numbers) -> Numbers:
        return Numbers(
            {episode + self.episodes for episode in own.episodes},
            {frame + self.frames for frame in own.frames},
            {self.tasks.get(number, number): text for number, text in own.tasks.items()},
        )

    def apply(self, batch: Batch) -> Batch:
        return replace(batch, columns=self.of_columns(batch.columns))

    def of_columns(self, columns: Arrays) -> Arrays:
        """Return the columns with `episode_index`, `index` and `task_index` renumbered, in the types that they had."""
        changed = {}
        for name, step in (("episode_index", self.episodes), ("index", self.frames)):
            if step and name in columns:
                changed[name] = pc.add(_integers(columns[name], name), step)
        if self.tasks and "task_index" in columns:
            own = _integers(columns["task_index"], "task_index")
            places = pc.index_in(own, pa.array(list(self.tasks), pa.int64()))
            changed["task_index"] = pc.coalesce(pa.array(list(self.tasks.values()), pa.int64()).take(places), own)
        for name, column in changed.items():
            try:
                changed[name] = column.cast(kind := columns[name].type)
            except pa.ArrowInvalid:
                raise SourceError(f"{name} outgrows {kind} in this set; give it a wider type with --features") from None
        return columns | changed


def _step_past(used: set[int], new: set[int]) -> int:
    return max(0, max(used) + 1 - min(new)) if used and new else 0


def _task_numbers(used: dict[int, str | None], new: dict[int, str | None]) -> dict[int, int]:
    """Map the task numbers that must change. A known text gets the dataset's number; a clash gets a free one."""
    by_text = {text: number for number, text in sorted(used.items(), reverse=True) if text is not None}
    taken, changes = set(used), {}
    for number, text in sorted(new.items()):
        if text in by_text:
            final = number if used.get(number) == text else by_text[text]
        else:
            final = max(taken) + 1 if number in taken else number
        taken.add(final)
        if final != number:
            changes[number] = final
    return changes


def renumbering_after(used: Numbers, new: Numbers) -> Renumbering:
    """Return the renumbering that moves `new` episodes and frames past `used`, and matches their tasks by text."""
    episodes, frames = _step_past(used.episodes, new.episodes), _step_past(used.frames, new.frames)
    return Renumbering(episodes, frames, _task_numbers(used.tasks, new.tasks))


def check_are_free(own: Numbers, later: Numbers) -> None:
    """Raise `SourceError` if a rerun's rows (`own`) need an episode or task number that a later append has taken."""
    tasks = (number for number, text in own.tasks.items() if text and later.tasks.get(number) not in (None, text))
    for name, taken in (("episode", own.episodes & later.episodes), ("task", set(tasks))):
        if taken:
            raise SourceError(
                f"the source has a new {name} {min(taken)}, and a set that was appended since has that number. "
                "Give --append to add what is new after that set, or --overwrite to convert this source alone"
            )


def _frames(parts: Iterable[tuple[Rows, Renumbering]], rename: Mapping[str, str], episodes: set[int]) -> pa.Table:
    """Return the distinct frames of these episodes, each with the `index` at which its episode starts."""
    names, wanted, tables = ("episode_index", "frame_index", "index"), pa.array(episodes, pa.int64()), []
    stored_names = {rename.get(name, name): name for name in names}
    for rows, change in parts:
        for chunk in rows.with_columns(name for name in stored_names if name in rows.features).chunks():
            columns = change.of_columns({stored_names[name]: column for name, column in chunk.items()})
            episode, frame, index = (_integers(columns.get(name, pa.nulls(row_count(chunk))), name) for name in names)
            table = pa.table({"episode": episode, "frame": frame, "start": pc.subtract(index, frame)})
            tables.append(table.filter(pc.is_in(episode, wanted)))
    return pa.concat_tables(tables).group_by(["episode", "frame", "start"]).aggregate([])


def check_can_follow(stored: list[Rows], rename: Mapping[str, str], new: list[tuple[Rows, Renumbering]]) -> None:
    """Raise `SourceError` if appending the `new` rows would merge two episodes that have the same number.

    One episode may be appended in pieces, as when a dataset is saved shard by shard. Such pieces have different frames,
    and agree on the `index` at which the episode starts.
    """
    episodes = {number for rows, change in new for number in change.of_numbers(Numbers.stored([rows], {})).episodes}
    if not (shared := episodes and episodes & Numbers.stored(stored, rename).episodes):
        return
    sides = _frames(((rows, Renumbering()) for rows in stored), rename, shared), _frames(new, {}, shared)
    counting = [([], "count_all"), ("frame", "count_distinct"), ("start", "count_distinct")]
    counts = pa.concat_tables(sides).group_by("episode").aggregate(counting)
    repeats_frames = pc.field("count_all") != pc.field("frame_count_distinct")
    if merged := counts.filter(repeats_frames | (pc.field("start_count_distinct") != 1))["episode"].to_pylist():
        raise SourceError(
            f"the dataset has an episode {min(merged)} already, and the source has another. Append the LeRobot "
            "folder itself, or convert both datasets into a new one; either continues the episodes' numbers"
        )


def renumberings_of_stored(datasets: list[list[Rows]]) -> list[Renumbering]:
    """Return the renumbering of each stored dataset, given as its splits, that follows those before it.

    Episodes and frames keep their numbers unless an episode's is taken, so that parts of one dataset join unchanged.
    """
    used, changes = Numbers(), []
    for splits in datasets:
        own = Numbers.stored(splits, {})
        change = renumbering_after(used, own)
        changes.append(Renumbering(tasks=change.tasks) if used.episodes.isdisjoint(own.episodes) else change)
        used.add(changes[-1].of_numbers(own))
    return changes


def _folders_of(view: Split) -> tuple[str, ...]:
    """Return the datasets that a view has rows of. Their order matters, because it has decided the view's numbers."""
    return tuple(dict.fromkeys(str(part.folder) for part in view.stored()))


def renumberings_of_views(views: list[Split]) -> list[Renumbering]:
    """Return the renumbering of each view in a concatenation. Views of the same dataset keep their common numbers."""
    origins = [_folders_of(view) if is_lerobot(view) else () for view in views]
    datasets = defaultdict[tuple[str, ...], list[Rows]](list)
    for origin, view in zip(origins, views, strict=True):
        if origin:  # The texts of the tasks are needed even if the view leaves them out.
            datasets[origin].append(view.rows.with_columns(view.rows.shards.features))
    shows_numbers = any(name in view.rows.names for view in views for name in COLUMNS)
    found = renumberings_of_stored(list(datasets.values())) if len(datasets) > 1 and shows_numbers else []
    changes = dict(zip(datasets, found, strict=False))
    return [changes.get(origin, Renumbering()) for origin in origins]
