"""Tasks on Ray: a bounded number in flight, and each run again if its worker is lost or falls silent."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dsio.errors import ClusterError, DsioError
from dsio.run.engines import ray_worker
from dsio.run.engines.ray_shipping import ship
from dsio.run.engines.threads import Results, Watch
from dsio.run.progress import Progress, Pulse
from dsio.run.stage import Assignment, Done, Resources, Task

_MOST_LOSSES = 6
_CAPACITY_SECONDS = 5


@dataclass
class _Flight:
    task: Task[Any]
    losses: int = 0
    node: str | None = None  # until it has given a sign of life
    pulse: Pulse = field(default_factory=Pulse)
    heard: float = field(default_factory=time.monotonic)


class RayEngine:
    """For a Ray that is connected already."""

    name = "ray"

    def __init__(self, workers: int | None, is_embedded: bool, progress: Progress) -> None:
        self._workers, self._progress, self._is_embedded = workers, progress, is_embedded
        self._is_checked = is_embedded
        self._silence = float(os.environ.get("DSIO_STALL_SECONDS", 30))
        self._perform: Any = None
        self._needs = Resources()
        self._flights: dict[Any, _Flight] = {}
        self._heard: dict[str, float] = {}  # when each node last gave a sign of life
        self._slots, self._counted_at = 0, float("-inf")
        self._assignment: Any = None
        self.nodes: set[str] = set()

    def _check_nodes(self) -> None:
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        if not nodes:
            self._progress.warn("the Ray cluster has no CPUs; waiting for a worker node to join")
        probe = ray.remote(num_cpus=0, max_retries=0)(ray_worker.probe)
        asked = [
            probe.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(
                [self._assignment]
            )
            for node in nodes
        ]
        for answer in ray.wait(asked, num_returns=len(asked), timeout=self._silence)[0] if asked else ():
            try:
                error = ray.get(answer)
            except (
                ray.exceptions.RayTaskError,
                ray.exceptions.RuntimeEnvSetupError,
                ray.exceptions.RaySystemError,
            ) as failure:
                cause = str(failure).strip().rpartition("\n")[2]
                raise ClusterError(
                    f"a node cannot run dsio: {cause}. Install dsio and its dependencies on every node"
                ) from None
            except ray.exceptions.RayError:  # it is gone, and will get no units
                continue
            if error:
                raise error
        self._is_checked = True

    def _count_slots(self) -> int:
        """How many of the stage's tasks the cluster's nodes can run at once."""
        needs = {name: amount for name, amount in (("CPU", self._needs.cpus), ("GPU", self._needs.gpus)) if amount}
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return sum(
            int(min((node.get(name, 0) / amount for name, amount in needs.items()), default=1)) for node in nodes
        )

    def _check_resources(self) -> None:
        """Ray would wait in silence. A cluster may yet grow such a node; an embedded Ray cannot."""
        if self._needs == Resources() or self._count_slots():
            return
        problem = f"no node has the {self._needs.cpus:g} CPUs and {self._needs.gpus:g} GPUs that a step asks for"
        if self._is_embedded:
            raise ClusterError(problem)
        self._progress.warn(f"{problem}; waiting for one to join")

    def _capacity(self) -> int:
        """More than can run at once, so that no worker waits for the driver and an autoscaler sees demand."""
        if time.monotonic() - self._counted_at > _CAPACITY_SECONDS:
            self._slots, self._counted_at = self._count_slots(), time.monotonic()
        return self._workers or max(4, 2 * self._slots)

    def _launch(self, task: Task[Any], losses: int = 0, is_retry: bool = False, **placement: Any) -> None:
        function = self._perform.options(**placement) if placement else self._perform
        self._flights[function.remote([self._assignment], task, is_retry)] = _Flight(task, losses)

    def _relaunch(self, flight: _Flight, why: str, **placement: Any) -> None:
        if flight.losses >= _MOST_LOSSES:
            raise ClusterError(
                f"a unit lost its worker {flight.losses + 1} times ({why}). If memory ran out, lower --workers. "
                "Run the same command again to go on"
            )
        self._launch(flight.task, flight.losses + 1, is_retry=True, **placement)

    def _replace_silent(self) -> None:
        """Ray does not notice a frozen worker or node for minutes. Should it thaw, the first result wins."""
        now = time.monotonic()
        started = sum(1 for flight in self._flights.values() if flight.node)
        for handle, flight in list(self._flights.items()):
            if flight.node is None and started >= self._slots:
                flight.heard = now  # it is only waiting for its turn
            if now - flight.heard < self._silence * 2**flight.losses:
                continue
            del self._flights[handle]
            ray.cancel(handle)
            others = sorted(self._heard.keys() - {flight.node}, key=self._heard.__getitem__)
            placement = {"scheduling_strategy": NodeAffinitySchedulingStrategy(others[-1], soft=True)} if others else {}
            if flight.node:  # it still holds its CPU, which may be the only one
                self._relaunch(flight, "it fell silent", num_cpus=0, **placement)
            else:
                self._launch(flight.task, flight.losses, is_retry=True, **placement)

    def _receive(self, handle: Any) -> tuple[Task[Any], Done] | None:
        flight = self._flights[handle]
        try:
            node, message = ray.get(next(handle))
        except (ray.exceptions.RayError, StopIteration) as error:
            if isinstance(error, ray.exceptions.RayTaskError):
                raise
            del self._flights[handle]
            self._relaunch(flight, type(error).__name__)
            return None
        flight.node, flight.heard = node, time.monotonic()
        self._heard[node] = flight.heard
        if isinstance(message, DsioError):
            raise message
        if isinstance(message, Pulse):
            flight.pulse = message
            return None
        del self._flights[handle]
        self.nodes.add(node)
        return flight.task, message

    def run(self, assignment: Assignment, tasks: Iterator[Task[Any]], watch: Watch) -> Results:
        self._assignment, self._needs, self._counted_at = ship(assignment), assignment.stage.resources, float("-inf")
        self._check_resources()
        # Without max_calls, Ray ends a worker after each task that had a GPU, and with it what a step has set up.
        remote = ray.remote(max_retries=0, max_calls=0, num_cpus=self._needs.cpus, num_gpus=self._needs.gpus)
        self._perform = remote(ray_worker.perform)
        if not self._is_checked:
            self._check_nodes()
        try:
            while True:
                for task in islice(tasks, max(0, self._capacity() - len(self._flights))):
                    self._launch(task)
                if not self._flights:
                    return
                handles = list(self._flights)
                ray.wait(handles, timeout=0.5)
                yield from filter(None, map(self._receive, ray.wait(handles, num_returns=len(handles), timeout=0)[0]))
                self._replace_silent()
                watch([(flight.task.weight, flight.pulse) for flight in self._flights.values()])
        finally:
            while self._flights:
                ray.cancel(self._flights.popitem()[0])
