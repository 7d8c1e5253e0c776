"""Runs tasks on Ray, with a bounded number in flight, and retries a task whose worker is lost or stalls."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from typing import Any, cast

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dsio.errors import ClusterError, DsioError
from dsio.runtime.crashes import CrashSearch, CrashTrace, SampleRange
from dsio.runtime.engines import ray_worker
from dsio.runtime.engines.interface import Results, Watch
from dsio.runtime.engines.ray_actors import ActorPool
from dsio.runtime.engines.ray_nodes import Liveness, check_nodes, count_slots
from dsio.runtime.progress import Heartbeat, Progress, stall_seconds
from dsio.runtime.stage import BoundStage, Resources, Task, TaskOutcome
from dsio.storage import Folder, Storage
from dsio.storage.backends import aws
from dsio.user_code import packed

_MAX_LOSSES = 6
_CAPACITY_SECONDS = 5
_SECONDS_TO_ANSWER = 3
_CRASHES = (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError, ray.exceptions.RayActorError)


def _with_aws_settings(options: dict[str, Any], url: str) -> dict[str, Any]:
    """Add the driver's AWS settings to an S3 URL's fsspec options. In `runtime_env`, Ray would show them to others."""
    is_s3 = url.startswith(("s3://", "s3a://"))
    return options | {aws.DRIVER_SETTINGS: aws.driver_settings(options)} if is_s3 else options


def _ship(bound: BoundStage) -> Any:
    """Put a stage in Ray's object store, with the driver's credentials and the user's modules. Return its reference."""
    env = bound.env
    remote_source = next((name for name in env.source_names if name.startswith("s3")), "")
    source = Storage(_with_aws_settings(env.source.options, remote_source))
    output = Folder(env.output.url, Storage(_with_aws_settings(env.output.storage.options, env.output.url)))
    shipped = BoundStage(bound.stage, replace(env, source=source, output=output))
    try:
        return packed(ray.cloudpickle, ray.put, shipped, env.functions)
    except TypeError as error:
        raise ClusterError(
            f"the job cannot be sent to Ray's workers: {str(error).partition(chr(10))[0]}; try --engine local"
        ) from None


@dataclass
class _Flight:
    """Tracks a task that is in flight, and what happened to its earlier attempts."""

    task: Task[Any]
    is_retry: bool = False
    losses: int = 0  # workers lost since the crash search last made progress
    stalls: int = 0  # the stalled attempts so far; each doubles the timeout
    search: CrashSearch | None = None
    number: int = 0  # identifies this attempt to the crash tracker
    avoided_nodes: frozenset[str] = frozenset()
    node: str | None = None  # None until its first heartbeat
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    heard_at: float = 0
    actor: Any = None


class RayEngine:
    """Runs tasks on a Ray that is already connected. `nodes` collects the nodes that have finished a task."""

    def __init__(self, workers: int | None, is_embedded: bool, progress: Progress) -> None:
        self._workers, self._progress, self._is_embedded = workers, progress, is_embedded
        self._is_checked = is_embedded
        self._timeout = stall_seconds()
        self._liveness = Liveness(self._timeout)
        self._perform: Any = None
        self._crash_tracker: Any = None
        self._needs = Resources()
        self._flights: dict[Any, _Flight] = {}
        self._actors: ActorPool | None = None
        self._waiting: deque[_Flight] = deque()  # tasks that wait for an idle actor
        self._numbers = count()
        self._slots, self._counted_at = 0, float("-inf")
        self._bound_ref: Any = None
        self.nodes: set[str] = set()

    def _check_resources(self, must_fail: bool) -> None:
        """Raise if no node fits a task, as Ray would hang. If the cluster can grow, warn unless `must_fail`."""
        if self._needs == Resources() or count_slots(self._needs):
            return
        cpus, gpus = self._needs
        problem = f"no node has the {cpus:g} CPUs and {gpus:g} GPUs that the map or a step asks for"
        if self._is_embedded or must_fail:
            raise ClusterError(problem)
        self._progress.warn(f"{problem}; waiting for one to join")

    def _capacity(self) -> int:
        """Return how many tasks to keep in flight: a surplus keeps workers busy, and shows an autoscaler the demand."""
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
        flight = replace(flight, number=next(self._numbers), avoided_nodes=self._liveness.frozen, actor=actor)
        flight = replace(flight, node=None, heartbeat=Heartbeat(), heard_at=time.monotonic())
        trace = flight.search and CrashTrace(flight.search, self._sample_reporter(flight))
        self._flights[function.remote([self._bound_ref], flight.task, flight.is_retry, trace)] = flight

    def _feed_actors(self, actors: ActorPool) -> None:
        wanted = min(len(self._flights) + len(self._waiting), max(1, self._slots))
        actors.grow_to(wanted, **self._away_from_frozen())
        while self._waiting and (actor := actors.acquire()) is not None:
            self._send(self._waiting.popleft(), actor.perform, actor)

    def _remove(self, handle: Any, is_healthy: bool) -> _Flight:
        flight = self._flights.pop(handle)
        if self._actors:
            self._actors.release(flight.actor, is_healthy)
        return flight

    def _cancel(self, handle: Any, force: bool) -> _Flight:
        if not self._actors:
            ray.cancel(handle, force=force)
        return self._remove(handle, is_healthy=False)

    def _sample_reporter(self, flight: _Flight) -> Callable[[SampleRange | None], None]:
        """Return the function with which a worker reports its current samples. Start the crash tracker if needed."""
        if self._crash_tracker is None:
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
            # It asks for memory, because Ray places an actor without needs through a random node, which may be frozen.
            tracker_class = ray.remote(num_cpus=0, memory=2**20, scheduling_strategy=here)(ray_worker.CrashTracker)
            self._crash_tracker = tracker_class.remote()
        return partial(ray_worker.report_samples, self._crash_tracker, flight.number)

    def _last_samples(self, flight: _Flight) -> SampleRange | None:
        """Return the samples that a lost worker last reported, or None if they are unknown, as on a first attempt."""
        if not (flight.search and self._crash_tracker):
            return None
        with suppress(ray.exceptions.RayError):
            answer = self._crash_tracker.pop_last.remote(flight.number)
            return cast(SampleRange | None, ray.get(answer, timeout=self._timeout))
        self._crash_tracker = None
        return None

    def _relaunch(self, flight: _Flight, why: str, **placement: Any) -> None:
        if flight.losses >= _MAX_LOSSES:
            raise ClusterError(
                f"a unit lost its worker {flight.losses + 1} times ({why}). If memory ran out, lower --workers. "
                "Run the same command again to go on"
            )
        self._launch(replace(flight, is_retry=True, losses=flight.losses + 1), **placement)

    def _after_crash(self, flight: _Flight, why: str) -> None:
        samples = self._last_samples(flight)
        search, has_narrowed = (flight.search or CrashSearch()).after_crash(samples)
        flight = replace(flight, search=search, losses=0 if has_narrowed else flight.losses)
        self._relaunch(flight, f"{why}, last on {samples}" if samples else why)

    def _after_stall(self, flight: _Flight) -> None:
        """Retry a stalled task elsewhere. No sample is blamed: a long call that holds the GIL looks the same."""
        samples = self._last_samples(flight)
        why = f"it fell silent on {samples}" if samples else "it fell silent"
        if samples:
            seconds = time.monotonic() - flight.heard_at
            self._progress.warn(f"a worker has not answered for {seconds:.0f} s on {samples}")
        other = self._liveness.most_recently_heard(other_than=str(flight.node))
        placement = {"scheduling_strategy": NodeAffinitySchedulingStrategy(other, soft=True)} if other else {}
        search = replace(flight.search or CrashSearch(), suspect=samples)
        # It reserves no CPU, because the stalled attempt may hold the only one. So it never waits for `other` either.
        self._relaunch(replace(flight, search=search, stalls=flight.stalls + 1), why, num_cpus=0, **placement)

    def _replace_stalled(self) -> None:
        """Resubmit the tasks of frozen workers and nodes, which Ray itself takes minutes to notice."""
        self._liveness.update()
        now = time.monotonic()
        has_free_slots = sum(1 for flight in self._flights.values() if flight.node) < self._slots
        for handle, flight in list(self._flights.items()):
            waited = now - flight.heard_at
            if flight.node and waited > self._timeout * 2**flight.stalls:
                self._after_stall(self._cancel(handle, force=True))
            elif not flight.node and flight.avoided_nodes != self._liveness.frozen:
                self._launch(replace(self._cancel(handle, force=False), is_retry=True))
            elif not flight.node and has_free_slots and waited > self._timeout:  # queued, or on a frozen node
                self._liveness.ping_silent()

    def _receive(self, handle: Any) -> tuple[Task[Any], TaskOutcome] | None:
        flight = self._flights[handle]
        try:
            node, message = ray.get(next(handle))
        except (ray.exceptions.RayError, StopIteration) as error:
            if isinstance(error, ray.exceptions.RayTaskError):
                raise
            self._remove(handle, is_healthy=False)
            (self._after_crash if isinstance(error, _CRASHES) else self._relaunch)(flight, type(error).__name__)
            return None
        flight.node, flight.heard_at = node, time.monotonic()
        self._liveness.record_heartbeat(node)
        if isinstance(message, DsioError):
            raise message
        if isinstance(message, Heartbeat):
            flight.heartbeat = message
            return None
        self._remove(handle, is_healthy=True)
        self.nodes.add(node)
        return flight.task, message

    def run(self, bound: BoundStage, tasks: Iterator[Task[Any]], watch: Watch) -> Results:
        self._bound_ref, self._needs, self._counted_at = _ship(bound), bound.stage.resources, float("-inf")
        self._check_resources(bound.stage.requires_resources)
        self._actors = ActorPool(self._needs) if bound.stage.uses_actors else None
        self._perform = ray.remote(max_retries=0, num_cpus=self._needs.cpus)(ray_worker.perform)
        if not self._is_checked:
            check_nodes(self._bound_ref, self._timeout, self._progress)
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
                ray.wait(handles + (self._actors.pending if self._actors and self._waiting else []), timeout=0.5)
                ready = ray.wait(handles, num_returns=len(handles), timeout=0)[0] if handles else []
                yield from filter(None, map(self._receive, ready))
                self._replace_stalled()
                watch([(flight.task.weight, flight.heartbeat) for flight in self._flights.values()])
        finally:
            for handle, flight in list(self._flights.items()):
                is_stalled = bool(flight.node) and time.monotonic() - flight.heard_at > _SECONDS_TO_ANSWER
                self._cancel(handle, force=is_stalled)  # a stalled task ignores a graceful cancel
            self._waiting.clear()
            if self._actors:
                self._actors.shut_down()
