"""Workers that stay: each holds its CPUs and GPUs, and what the stage has set up, from task to task."""

from typing import Any

import ray

from dsio.run.engines import ray_worker
from dsio.run.stage import Resources


class Actors:
    """A task goes only to an actor that has started, so none waits behind one that other jobs leave no room for."""

    def __init__(self, needs: Resources) -> None:
        self._class = ray.remote(num_cpus=needs.cpus, num_gpus=needs.gpus)(ray_worker.Actor)
        self._starting: dict[Any, Any] = {}  # by the answer that each will give
        self._idle: list[Any] = []
        self._busy: list[Any] = []

    def grow_to(self, count: int, **placement: Any) -> None:
        for _ in range(count - len(self._starting) - len(self._idle) - len(self._busy)):
            actor = self._class.options(**placement).remote()
            self._starting[actor.is_up.remote()] = actor

    @property
    def answers(self) -> list[Any]:
        """To wait for, beside the tasks."""
        return list(self._starting)

    def take(self) -> Any:
        """An idle one, or None. One that failed to start fails its first task."""
        if self._starting:
            self._idle += map(self._starting.pop, ray.wait(self.answers, num_returns=len(self._starting), timeout=0)[0])
        if not self._idle:
            return None
        self._busy.append(self._idle.pop())
        return self._busy[-1]

    def give_back(self, actor: Any, is_sound: bool) -> None:
        self._busy = [other for other in self._busy if other is not actor]
        if is_sound:
            self._idle.append(actor)
        else:
            ray.kill(actor)

    def end(self) -> None:
        for actor in (*self._starting.values(), *self._idle, *self._busy):
            ray.kill(actor)
