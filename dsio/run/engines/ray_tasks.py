"""Tasks on Ray: a bounded number in flight, and each run again if its worker is lost or falls silent."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any, cast

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dsio.errors import ClusterError, DsioError
from dsio.run.crashes import CrashSearch, SampleRange
from dsio.run.engines import ray_worker
from dsio.run.engines.ray_actors import Actors
from dsio.run.engines.ray_nodes import Liveness, check_nodes, count_slots
from dsio.run.engines.ray_shipping import ship
from dsio.run.engines.threads import Results, Watch
from dsio.run.progress import Heartbeat, Progress, stall_seconds
from dsio.run.stage import BoundStage, Resources, Task, TaskOutcome

_MOST_LOSSES = 6
_CAPACITY_SECONDS = 5
_SECONDS_TO_ANSWER = 3
_CRASHES = (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError, ray.exceptions.RayActorError)


@dataclass
class _Flight:
    task: Task[Any]
    is_retry: bool = False
    losses: int = 0
    silences: int = 0
    search: CrashSearch | None = None
    number: int = 0
    avoids: frozenset[str] = frozenset()  # nodes
    node: str | None = None  # until it has given a sign of life
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    heard: float = 0
    actor: Any = None


class RayEngine:
    """For a Ray that is connected already."""

    name = "ray"

    def __init__(self, workers: int | None, is_embedded: bool, progress: Progress) -> None:
        self._workers, self._progress, self._is_embedded = workers, progress, is_embedded
        self._is_checked = is_embedded
        self._silence = stall_seconds()
        self._liveness = Liveness(self._silence)
        self._perform: Any = None
        self._crash_tracker: Any = None
        self._needs = Resources()
        self._flights: dict[Any, _Flight] = {}
        self._actors: Actors | None = None
        self._waiting: deque[_Flight] = deque()  # for an actor
        self._numbers = count()
        self._slots, self._counted_at = 0, float("-inf")
        self._assignment: Any = None
        self.nodes: set[str] = set()

    def _check_resources(self, insists: bool) -> None:
        """Ray would wait in silence. A cluster may yet grow such a node; an embedded Ray cannot."""
        if self._needs == Resources() or count_slots(self._needs):
            return
        problem = (
            f"no node has the {self._needs.cpus:g} CPUs and {self._needs.gpus:g} GPUs that the map or a step asks for"
        )
        if self._is_embedded or insists:
            raise ClusterError(problem)
        self._progress.warn(f"{problem}; waiting for one to join")

    def _capacity(self) -> int:
        """More than can run at once, so that no worker waits for the driver and an autoscaler sees demand."""
        if time.monotonic() - self._counted_at > _CAPACITY_SECONDS:
            self._slots, self._counted_at = count_slots(self._needs), time.monotonic()
        return self._workers or max(4, 2 * self._slots)

    def _away_from_frozen(self) -> dict[str, Any]:
        frozen = self._liveness.frozen
        return {"label_selector": {"ray.io/node-id": f"!in({','.join(frozen)})"}} if frozen else {}

    def _launch(self, flight: _Flight, **placement: Any) -> None:
        if self._actors:
            self._waiting.append(flight)
            return
        if "scheduling_strategy" not in placement:
            placement |= self._away_from_frozen()
        self._send(flight, self._perform.options(**placement) if placement else self._perform)

    def _send(self, flight: _Flight, function: Any, actor: Any = None) -> None:
        flight = replace(flight, number=next(self._numbers), avoids=self._liveness.frozen, actor=actor)
        flight = replace(flight, node=None, heartbeat=Heartbeat(), heard=time.monotonic())
        tracing = flight.search and ray_worker.Tracing(flight.search, self._started_crash_tracker(), flight.number)
        self._flights[function.remote([self._assignment], flight.task, flight.is_retry, tracing)] = flight

    def _feed_actors(self, actors: Actors) -> None:
        wanted = min(len(self._flights) + len(self._waiting), max(1, self._slots))
        actors.grow_to(wanted, **self._away_from_frozen())
        while self._waiting and (actor := actors.take()) is not None:
            self._send(self._waiting.popleft(), actor.perform, actor)

    def _land(self, handle: Any, is_sound: bool) -> _Flight:
        flight = self._flights.pop(handle)
        if self._actors:
            self._actors.give_back(flight.actor, is_sound)
        return flight

    def _cancel(self, handle: Any, force: bool) -> _Flight:
        if not self._actors:
            ray.cancel(handle, force=force)
        return self._land(handle, is_sound=False)

    def _started_crash_tracker(self) -> Any:
        if self._crash_tracker is None:
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
            # Ray has a random node place an actor that needs nothing at all, and that node may be frozen.
            self._crash_tracker = ray.remote(num_cpus=0, memory=2**20, scheduling_strategy=here)(
                ray_worker.CrashTracker
            ).remote()
        return self._crash_tracker

    def _last_piece(self, flight: _Flight) -> SampleRange | None:
        """What a lost worker was working on, if it was told to say."""
        if not (flight.search and self._crash_tracker):
            return None
        with suppress(ray.exceptions.RayError):
            return cast(
                SampleRange | None, ray.get(self._crash_tracker.last_told.remote(flight.number), timeout=self._silence)
            )
        self._crash_tracker = None
        return None

    def _relaunch(self, flight: _Flight, why: str, **placement: Any) -> None:
        if flight.losses >= _MOST_LOSSES:
            raise ClusterError(
                f"a unit lost its worker {flight.losses + 1} times ({why}). If memory ran out, lower --workers. "
                "Run the same command again to go on"
            )
        self._launch(replace(flight, is_retry=True, losses=flight.losses + 1), **placement)

    def _after_crash(self, flight: _Flight, why: str) -> None:
        piece = self._last_piece(flight)
        search, is_nearer = (flight.search or CrashSearch()).after_crash(piece)
        flight = replace(flight, search=search, losses=0 if is_nearer else flight.losses)
        self._relaunch(flight, f"{why}, last on {piece}" if piece else why)

    def _after_silence(self, flight: _Flight) -> None:
        """Its worker is frozen, or is in a call that holds the interpreter's lock. That may end, so none is blamed."""
        piece = self._last_piece(flight)
        why = f"it fell silent on {piece}" if piece else "it fell silent"
        if piece:
            self._progress.warn(f"a worker has not answered for {time.monotonic() - flight.heard:.0f} s on {piece}")
        other = self._liveness.last_heard(other_than=str(flight.node))
        placement = {"scheduling_strategy": NodeAffinitySchedulingStrategy(other, soft=True)} if other else {}
        search = replace(flight.search or CrashSearch(), suspect=piece)
        # With no CPU, since the silent one still holds what may be the only one. So it never waits for `other` either.
        self._relaunch(replace(flight, search=search, silences=flight.silences + 1), why, num_cpus=0, **placement)

    def _replace_silent(self) -> None:
        """Ray does not notice a frozen worker or node for minutes. Should it thaw, the first result wins."""
        self._liveness.collect()
        now = time.monotonic()
        has_free_slots = sum(1 for flight in self._flights.values() if flight.node) < self._slots
        for handle, flight in list(self._flights.items()):
            waited = now - flight.heard
            if flight.node and waited > self._silence * 2**flight.silences:
                self._after_silence(self._cancel(handle, force=True))
            elif not flight.node and flight.avoids != self._liveness.frozen:
                self._launch(replace(self._cancel(handle, force=False), is_retry=True))
            elif not flight.node and has_free_slots and waited > self._silence:  # for another job, or on a frozen node
                self._liveness.ask()

    def _receive(self, handle: Any) -> tuple[Task[Any], TaskOutcome] | None:
        flight = self._flights[handle]
        try:
            node, message = ray.get(next(handle))
        except (ray.exceptions.RayError, StopIteration) as error:
            if isinstance(error, ray.exceptions.RayTaskError):
                raise
            self._land(handle, is_sound=False)
            (self._after_crash if isinstance(error, _CRASHES) else self._relaunch)(flight, type(error).__name__)
            return None
        flight.node, flight.heard = node, time.monotonic()
        self._liveness.hear(node)
        if isinstance(message, DsioError):
            raise message
        if isinstance(message, Heartbeat):
            flight.heartbeat = message
            return None
        self._land(handle, is_sound=True)
        self.nodes.add(node)
        return flight.task, message

    def run(self, assignment: BoundStage, tasks: Iterator[Task[Any]], watch: Watch) -> Results:
        self._assignment, self._needs, self._counted_at = ship(assignment), assignment.stage.resources, float("-inf")
        self._check_resources(assignment.stage.insists)
        self._actors = Actors(self._needs) if assignment.stage.keeps_workers else None
        self._perform = ray.remote(max_retries=0, num_cpus=self._needs.cpus)(ray_worker.perform)
        if not self._is_checked:
            check_nodes(self._assignment, self._silence, self._progress)
            self._is_checked = True
        try:
            while True:
                for task in islice(tasks, max(0, self._capacity() - len(self._flights) - len(self._waiting))):
                    self._launch(_Flight(task))
                if not (self._flights or self._waiting):
                    return
                if self._actors:
                    self._feed_actors(self._actors)
                handles = list(self._flights)
                ray.wait(handles + (self._actors.answers if self._actors and self._waiting else []), timeout=0.5)
                ready = ray.wait(handles, num_returns=len(handles), timeout=0)[0] if handles else []
                yield from filter(None, map(self._receive, ready))
                self._replace_silent()
                watch([(flight.task.weight, flight.heartbeat) for flight in self._flights.values()])
        finally:
            for handle, flight in list(self._flights.items()):  # one that is silent would not hear a plain request
                self._cancel(handle, force=bool(flight.node) and time.monotonic() - flight.heard > _SECONDS_TO_ANSWER)
            self._waiting.clear()
            if self._actors:
                self._actors.end()
