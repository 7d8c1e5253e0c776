"""Bringing every unit of a plan to a receipt, with one schema, doing only what is not done yet."""

from collections.abc import Callable
from contextlib import closing

from dsio.errors import DatasetError, SchemaError
from dsio.pipeline.engines import Engine
from dsio.pipeline.job import Job
from dsio.pipeline.progress import Meter, Progress
from dsio.pipeline.reconcile import Reconciler, Redo, final_features
from dsio.pipeline.resume import FinishedWork
from dsio.pipeline.slots import Slot
from dsio.pipeline.task import Task
from dsio.sources.ledger import over_budget
from dsio.sources.plan import Unit
from dsio.store import layout
from dsio.store.records import Counts, Entry, StoredFile, digest


class Converter:
    def __init__(
        self, job: Job, finished: FinishedWork, engine: Callable[[int, int], Engine], progress: Progress, one_pass: bool
    ) -> None:
        self._job, self._finished, self._engine, self._progress, self._one_pass = (
            job,
            finished,
            engine,
            progress,
            one_pass,
        )
        self._budget = job.options.max_rejected
        self.converted: set[str] = set()

    def convert(self, slots: list[Slot], floor: str, known: dict[str, StoredFile]) -> None:
        """`floor` is the schema that the dataset has already, and `known` the receipts that units are known to have."""
        self._progress.phase("checking finished work", "units")
        wanted = ((slot.id, self._stem(slot, floor), known.get(slot.id)) for slot in slots)
        for slot, outcome in zip(slots, self._finished.find_all(wanted), strict=True):
            slot.outcome = outcome
            self._progress.tick(outcome is not None)
        todo = [(slot, slot.unit) for slot in slots if slot.unit and not slot.outcome]
        if self._one_pass and any(slot.id in known for slot, _ in todo):
            raise DatasetError(
                f"the shards written to {self._job.output} were removed, and an iterator cannot be read again"
            )
        self._run("converting", slots, [*todo], floor)

    def reconcile(self, slots: list[Slot], others: list[Slot], floor: str) -> str:
        """Returns the final schema. `others` belong to the dataset's other parts."""
        declared = self._job.options.features
        final = final_features([floor, *(slot.done.features for slot in slots)], declared)
        for _ in range(3):
            reconciler = Reconciler(final, declared)
            todo = [(slot, work) for slot in (*others, *slots) if (work := self._second_pass(slot, reconciler))]
            if not todo:
                return final
            found = self._finished.find_all((slot.id, self._stem(slot, final), None) for slot, _ in todo)
            left = []
            for (slot, work), outcome in zip(todo, found, strict=True):
                if outcome and self._is_in_place(outcome.entry):
                    slot.outcome = outcome
                else:
                    left.append((slot, work))
            self._run("reconciling types", slots, left, final)
            final = final_features([final, *(text for slot, _ in todo for text in slot.done.stored_features)], declared)
        raise SchemaError("the rows have other types each time they are made; give the types with --features")

    def _is_in_place(self, entry: Entry) -> bool:
        folder = layout.shard_folder(entry.split, self._job.format, self._job.is_dict)
        return all(shard.name.rpartition("data-")[0] == folder for shard in entry.shards)

    def _second_pass(self, slot: Slot, reconciler: Reconciler) -> Unit | Entry | None:
        outcome = slot.done
        redo, source = reconciler.needed(outcome.stored_features), None if self._one_pass else slot.unit
        if redo is Redo.NOTHING and self._is_in_place(outcome.entry):
            return None
        if redo is Redo.FROM_SOURCE and not source:
            why = (
                "an iterator cannot be read again" if slot.unit else "an append does not read the earlier sources again"
            )
            raise reconciler.refusal(outcome.stored_features, why)
        return source if source and (redo is Redo.FROM_SOURCE or outcome.grouped) else outcome.entry

    def _stem(self, slot: Slot, features: str) -> str:
        return layout.receipt_stem(self._job.id, slot.id, digest([features, self._job.is_dict])[:8])

    def check_budget(self, slots: list[Slot], read_in_planning: int) -> None:
        counts = Counts.total(slot.outcome.entry.counts for slot in slots if slot.outcome)
        if not self._budget.allows(counts.rejected, counts.read + read_in_planning):
            raise over_budget(
                next(slot.outcome.rejection for slot in slots if slot.outcome and slot.outcome.rejection), self._budget
            )

    def _run(self, phase: str, slots: list[Slot], todo: list[tuple[Slot, Unit | Entry]], features: str) -> None:
        if self._budget.percent is None:
            self.check_budget(slots, 0)
        if not todo:
            return
        rejected = sum(slot.outcome.entry.counts.rejected for slot in slots if slot.outcome)
        by_number = {slot.number: slot for slot, _ in todo}

        def task(slot: Slot, work: Unit | Entry) -> Task:
            earlier = slot.outcome
            allowed = self._budget.left(rejected - (earlier.entry.counts.rejected if earlier else 0))
            receipt = self._finished.next_name(self._stem(slot, features))
            return Task(slot.number, slot.id, work, receipt, features, earlier.features if earlier else None, allowed)

        meter = Meter(self._progress, sum(task(*item).weight for item in todo))
        engine = self._engine(meter.total, len(todo))
        self._progress.phase(phase)
        results = engine.run(self._job, (task(*item) for item in todo), meter.watch)
        with closing(results):
            for done, outcome in results:
                slot = by_number[done.number]
                if isinstance(done.work, Unit):
                    rejected += outcome.entry.counts.rejected - (
                        slot.outcome.entry.counts.rejected if slot.outcome else 0
                    )
                    self.converted.add(slot.id)
                slot.outcome = outcome.compact()
                if len(self.converted) == 1 < len(todo) and isinstance(done.work, Unit):  # a typo, hours before the end
                    for name, hint in outcome.unseen.items():
                        self._progress.warn(f"no sample so far has a column {name!r}{hint}")
                meter.finish(done, outcome.entry)
                if (self._budget.left(rejected) or 0) < 0:
                    self.check_budget(slots, 0)
