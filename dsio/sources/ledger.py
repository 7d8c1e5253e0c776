"""The account of one unit: every sample that it reads is written, filtered or rejected."""

from collections.abc import Callable

from dsio.errors import BadSampleError
from dsio.store.records import Counts, Rejection

_MOST_WARNINGS = 20


def over_budget(rejection: Rejection | None, budget: object) -> BadSampleError:
    if str(budget) == "0":
        return BadSampleError(f"bad sample: {rejection}. To record bad samples and go on, give --max-rejected N or P%")
    return BadSampleError(
        f"more samples are bad than --max-rejected {budget} allows; one is {rejection}. "
        "Raise it and run again: finished work is kept"
    )


class Ledger:
    def __init__(
        self, allowed: int | None = None, budget: object = 0, check_stop: Callable[[], None] = lambda: None
    ) -> None:
        """`allowed` is what is left of the job's `budget`; None is no limit. Long loops call `check_stop`."""
        self._allowed, self._budget, self.check_stop = allowed, budget, check_stop
        self.reset()

    def reset(self) -> None:
        self.counts = Counts()
        self.stored_bytes = 0
        self.tar_bytes = 0  # that the rows so far came from
        self.rejections: list[Rejection] = []
        self.warnings: dict[str, str] = {}

    @property
    def is_spent(self) -> bool:
        return self._allowed is not None and self.counts.rejected >= self._allowed

    def reject(self, rejection: Rejection) -> None:
        if self.is_spent:
            raise over_budget(rejection, self._budget)
        self.counts.rejected += 1
        self.rejections.append(rejection)

    def warn(self, topic: str, message: str) -> None:
        """One warning a topic is kept, here and over the whole job."""
        if len(self.warnings) < _MOST_WARNINGS:
            self.warnings.setdefault(topic, message)
