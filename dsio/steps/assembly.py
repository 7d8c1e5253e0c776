"""Builds steps from options, and puts them in the order in which they run."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from dsio import user_code
from dsio.errors import OptionError
from dsio.steps.fetch import Fetch
from dsio.steps.interface import Step


def load_step(given: Any) -> Step:
    """Return the step for a value of `--step`: a `Step`, a subclass, or the `module:name` of either."""
    step = user_code.load(given, "--step")
    if isinstance(step, type) and issubclass(step, Step):
        step = step()
    if not isinstance(step, Step):
        raise OptionError(f"--step takes a dsio.Step or a subclass of it, not {given!r}")
    return step


def step_from_options(class_path: str, option_value: Callable[[str], Any]) -> Step:
    """Build the step that an option declares. Each constructor parameter gets the option of the same name."""
    step_class: type[Step] = pkgutil.resolve_name(class_path)
    return step_class(**{name: option_value(name) for name in inspect.signature(step_class).parameters})


def in_running_order(steps: list[Step]) -> list[Step]:
    """Sort steps by phase, and add a `Fetch` if any of them opens media."""
    if any(step.traits.opens_media for step in steps):
        steps = [*steps, Fetch(tuple(kind for step in steps for kind in step.traits.reads_whole))]
    return sorted(steps, key=lambda step: step.traits.phase)
