"""Units as Ray tasks: a bounded number in flight, and each run again if its worker is lost or falls silent."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dsio.errors import ClusterError, DsioError
from dsio.pipeline.engines import ray_worker
from dsio.pipeline.engines.ray_shipping import ship
from dsio.pipeline.engines.threads import Results, Watch
from dsio.pipeline.job import Job
from dsio.pipeline.progress import Progress, Pulse
from dsio.pipeline.task import Outcome, Task
from dsio.sources.plan import Source

_MOST_LOSSES = 6
_CAPACITY_SECONDS = 5


@dataclass
class _Flight:
    task: Task
    losses: int = 0
    node: str | None = None  # until it has given a sign of life
    pulse: Pulse = field(default_factory=Pulse)
    heard: float = field(default_factory=time.monotonic)


class RayEngine:
    name = "ray"

    def __init__(self, source: Source, workers: int | None, is_embedded: bool, progress: Progress) -> None:
        self._source, self._workers, self._progress = source, workers, progress
        self._is_checked = is_embedded
        self._silence = float(os.environ.get("DSIO_STALL_SECONDS", 30))
        self._convert = ray.remote(max_retries=0)(ray_worker.convert)
        self._flights: dict[Any, _Flight] = {}
        self._heard: dict[str, float] = {}  # when each node last gave a sign of life
        self._cpus, self._counted_at = 0, float("-inf")
        self._job: Any = None
        self.nodes: set[str] = set()

    def _check_nodes(self) -> None:
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        if not nodes:
            self._progress.warn("the Ray cluster has no CPUs; waiting for a worker node to join")
        probe = ray.remote(num_cpus=0, max_retries=0)(ray_worker.probe)
        inputs = self._source.landmarks()
        asked = [
            probe.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(
                [self._job], inputs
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

    def _capacity(self) -> int:
        """More than the CPUs, so that no worker waits for the driver and an autoscaler sees demand."""
        if time.monotonic() - self._counted_at > _CAPACITY_SECONDS:
            self._cpus, self._counted_at = int(ray.cluster_resources().get("CPU", 0)), time.monotonic()
        return self._workers or max(4, 2 * self._cpus)

    def _launch(self, task: Task, losses: int = 0, **placement: Any) -> None:
        function = self._convert.options(**placement) if placement else self._convert
        self._flights[function.remote([self._job], task)] = _Flight(task, losses)

    def _relaunch(self, flight: _Flight, why: str, **placement: Any) -> None:
        if flight.losses >= _MOST_LOSSES:
            raise ClusterError(
                f"a unit lost its worker {flight.losses + 1} times ({why}). If memory ran out, lower --workers. "
                "Run the same command again to go on"
            )
        self._launch(flight.task, flight.losses + 1, **placement)

    def _replace_silent(self) -> None:
        """Ray does not notice a frozen worker or node for minutes. Should it thaw, the first receipt wins."""
        now = time.monotonic()
        started = sum(1 for flight in self._flights.values() if flight.node)
        for handle, flight in list(self._flights.items()):
            if flight.node is None and started >= self._cpus:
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
                self._launch(flight.task, flight.losses, **placement)

    def _receive(self, handle: Any) -> tuple[Task, Outcome] | None:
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

    def run(self, job: Job, tasks: Iterator[Task], watch: Watch) -> Results:
        self._job = ship(job, self._source.names, self._source.functions)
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
                watch([(flight.task, flight.pulse) for flight in self._flights.values()])
        finally:
            while self._flights:
                ray.cancel(self._flights.popitem()[0])
