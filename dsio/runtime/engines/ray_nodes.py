"""Checks a cluster's nodes: whether they can run the job, how many tasks fit on them, and which are frozen."""

import time
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dsio.errors import ClusterError
from dsio.runtime.engines import ray_worker
from dsio.runtime.progress import Progress
from dsio.runtime.stage import Resources

_SETUP_ERRORS = (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError, ray.exceptions.RaySystemError)


def _nodes_with_cpus() -> list[str]:
    return [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]


def check_nodes(bound_ref: Any, seconds: float, progress: Progress) -> None:
    """Raise if any node cannot load the job or see its files. A node that takes over `seconds` is not checked."""
    nodes = _nodes_with_cpus()
    if not nodes:
        progress.warn("the Ray cluster has no CPUs; waiting for a worker node to join")
    probe = ray.remote(num_cpus=0, max_retries=0)(ray_worker.probe)
    asked = [
        probe.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote([bound_ref])
        for node in nodes
    ]
    for answer in ray.wait(asked, num_returns=len(asked), timeout=seconds)[0] if asked else ():
        try:
            error = ray.get(answer)
        except _SETUP_ERRORS as failure:
            cause = str(failure).strip().rpartition("\n")[2]
            raise ClusterError(
                f"a node cannot run dsio: {cause}. Install dsio and its dependencies on every node"
            ) from None
        except ray.exceptions.RayError:  # the node is gone, and will get no units
            continue
        if error:
            raise error


def count_slots(needs: Resources) -> int:
    """Return how many tasks with these needs the cluster can run at once."""
    amounts = {name: amount for name, amount in (("CPU", needs.cpus), ("GPU", needs.gpus)) if amount}
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return sum(int(min((node.get(name, 0) / amount for name, amount in amounts.items()), default=1)) for node in nodes)


class Liveness:
    """Detects frozen nodes. A node that is merely busy with another job still answers a ping that needs no CPU."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._heard: dict[str, float] = {}
        self._pings: dict[Any, tuple[str, float]] = {}
        self._asked_at = float("-inf")
        self.frozen: frozenset[str] = frozenset()

    def record_heartbeat(self, node: str) -> None:
        self._heard[node] = time.monotonic()

    def most_recently_heard(self, other_than: str) -> str | None:
        return max(self._heard.keys() - {other_than, *self.frozen}, key=self._heard.__getitem__, default=None)

    def ping_silent(self) -> None:
        """Ping the nodes without a recent heartbeat, at most once per timeout. `update` collects the answers."""
        now = time.monotonic()
        if now - self._asked_at < self._timeout:
            return
        self._asked_at, asked = now, {node for node, _ in self._pings.values()}
        ping = ray.remote(num_cpus=0, max_retries=0)(ray_worker.ping)
        for node in _nodes_with_cpus():
            if node not in asked and now - self._heard.get(node, float("-inf")) > self._timeout / 2:
                there = NodeAffinitySchedulingStrategy(node, soft=False)
                self._pings[ping.options(scheduling_strategy=there).remote()] = node, now

    def update(self) -> None:
        """Set `frozen` to the nodes whose ping is overdue. A dead node's ping fails instead, and it gets no tasks."""
        if self._pings:
            for answer in ray.wait(list(self._pings), num_returns=len(self._pings), timeout=0)[0]:
                del self._pings[answer]
        now = time.monotonic()
        self.frozen = frozenset(node for node, asked in self._pings.values() if now - asked > self._timeout)
