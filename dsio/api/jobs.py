"""From a user's options to a job: the one place that knows which option makes which step."""

import dataclasses
from functools import partial
from typing import Any

from dsio import user_code
from dsio.api.recipes import name_of, recipe_from
from dsio.errors import OptionError
from dsio.features.media.requests import TranscodeSettings
from dsio.features.types import Audio, File, Image, Video
from dsio.filters import RowFilter
from dsio.options import Options
from dsio.run.engines import EngineChoice
from dsio.run.exchange.arrangement import Arrangement
from dsio.run.job import Job, WriteSettings
from dsio.run.pipeline import Pipeline
from dsio.run.progress import Progress
from dsio.run.report import Report
from dsio.run.write import write
from dsio.sizes import printable
from dsio.sources.columns import Pushdown
from dsio.sources.feed import Feed
from dsio.sources.interface import SourceOptions
from dsio.steps.assembly import in_running_order, load_step, step_from_options
from dsio.steps.conform import Conform
from dsio.steps.filter import Filter
from dsio.steps.interface import Phase, Step, main_method
from dsio.steps.map import Map
from dsio.steps.place_media import PlaceMedia
from dsio.steps.probe import SUFFIX, RefreshProbe
from dsio.steps.segment import MakeSegments
from dsio.steps.select import Select
from dsio.storage import Folder, Storage, urls
from dsio.table.media_rule import MediaRule

_NOT_RECORDED = ("address", "source_options", "storage_options")  # they may hold secrets
_LONGEST_RECORDED = 200
_EPISODE = "episode_index"  # LeRobot's column


def load_map(given: Any) -> Any:
    """A function or a class, from itself or its name."""
    function = user_code.load(given, "--map")
    if not callable(function):
        raise OptionError(f"{function!r} is not a function")
    return function


def _why_rows_must_align(options: Options) -> str:
    if options.keep_together:
        return "--keep-together must know the sample of each. Leave out --batch-size"
    if options.holdout and not options.holdout_by:
        return "--holdout must know the sample of each. Return a column that tells it, and name that with --holdout-by"
    return ""


def map_step(function: Any, options: Options, encoded_later: tuple[type[File], ...], is_last: bool) -> Map:
    """A class may say what it needs itself, as a step does."""
    own = user_code.class_of(function)
    return Map(
        function,
        options.features,
        is_last,
        batch_size=options.batch_size,
        timeout=options.map_timeout,
        cpus=getattr(own, "cpus", 1) if options.cpus is None else options.cpus,
        gpus=getattr(own, "gpus", 0) if options.gpus is None else options.gpus,
        encoded_later=encoded_later,
        why_rows_must_align=_why_rows_must_align(options),
    )


def described(options: Options) -> dict[str, str]:
    """The options that were given, as short texts."""
    defaults = Options()
    given = {name: getattr(options, name) for name in Options.names() if name not in _NOT_RECORDED}
    given |= {"map": options.map and name_of(options.map), "steps": list(map(name_of, options.steps))}
    changed = {name: value for name, value in given.items() if str(value) != str(getattr(defaults, name))}
    return {name: printable(urls.public(str(value))[:_LONGEST_RECORDED]) for name, value in changed.items()}


def source_options_of(options: Options) -> SourceOptions:
    """Those that say how to read files."""
    return SourceOptions(**{name: getattr(options, name) for name in SourceOptions.__struct_fields__})


def requests_of(options: Options) -> dict[type[File], TranscodeSettings]:
    """For each kind of media that is to be transcoded."""
    return {kind: it for kind, it in ((Image, options.image), (Audio, options.audio), (Video, options.video)) if it}


def engine_of(options: Options) -> EngineChoice:
    """Where the tasks run."""
    return EngineChoice(options.engine, options.address, options.workers)


def writing_of(options: Options, is_cache: bool = False) -> WriteSettings:
    """How the stored dataset is treated."""
    given = {it.name: getattr(options, it.name) for it in dataclasses.fields(WriteSettings) if it.name != "is_cache"}
    return WriteSettings(**given, is_cache=is_cache)


def _episode_column(options: Options) -> str | None:
    """Return the source's column of episodes, if these options would tear episodes apart should it have one."""
    moves_single_rows = options.shuffle is not None or (options.holdout and not options.holdout_by)
    if options.keep_together or not moves_single_rows:
        return None
    return next((old for old, new in options.rename.items() if new == _EPISODE), _EPISODE)


def _with_whole_episodes(job: Job, options: Options, output: str | None) -> Job:
    grouped = make_job(job.feed, dataclasses.replace(options, keep_together=job.pipeline.episode_column), output)
    return dataclasses.replace(
        job, pipeline=grouped.pipeline, functions=grouped.functions, with_whole_episodes=None, same_as=job
    )


def _step_classes(options: Options) -> list[str]:
    wanted = {
        "dsio.steps.sample_keys:SampleKeys": options.holdout,
        "dsio.steps.transcode:Transcode": requests_of(options),
        "dsio.steps.probe:Probe": options.probe,
    }
    return [path for path, value in wanted.items() if value]


def make_job(feed: Feed, options: Options, output: str | None) -> Job:
    """`output` is None for a stream."""
    has_filter = options.filters is not None and not (isinstance(options.filters, list | tuple) and not options.filters)
    row_filter = RowFilter(options.filters) if has_filter else None
    function = None if options.map is None else load_map(options.map)
    own_steps = list(map(load_step, options.steps))
    option_steps = [step_from_options(path, partial(getattr, options)) for path in _step_classes(options)]
    transforms = own_steps + [step for step in option_steps if step.traits.phase is Phase.TRANSFORM]
    functions = [*([function] if function else []), *map(main_method, own_steps)]
    from_python, rule = feed.operation == "save", MediaRule(options.media, output)
    first_column = options.columns[0] if options.columns else ""
    requests = requests_of(options)
    embeds = options.media == "embed" and output is not None
    asked_for = [*(row_filter.names if row_filter else ()), *(options.columns or ())]
    probes_first = options.probe and (bool(function or transforms) or any(SUFFIX in name for name in asked_for))
    rename = {old + SUFFIX: new + SUFFIX for old, new in options.rename.items() if probes_first} | options.rename
    arrangement = Arrangement(options.dedupe, options.holdout, options.holdout_by, options.shuffle, feed.scattered)
    if arrangement and output is None:
        raise OptionError("dedupe, holdout and shuffle need all rows at once, so they do not go with streaming=True")
    segments = MakeSegments(*options.segment) if options.segment else None
    steps: list[Step] = [
        Filter(row_filter, options.keep_together, segments, probes_first),
        *([Select(options.columns, rename)] if options.columns or options.rename else []),
        *([map_step(function, options, tuple(requests), is_last=not transforms)] if function else []),
        *own_steps,
        *option_steps,
        *([RefreshProbe()] if requests and not options.probe else []),
        Conform(options.features, options.rename.get(first_column, first_column), extracts_segments=embeds),
        PlaceMedia(rule, options.check_media, looks_up_beside_bytes=from_python),
    ]
    steps = in_running_order(steps)
    pushdown = Pushdown(
        columns=options.columns,
        rename=options.rename,
        declared=options.features,
        filter=row_filter,
        keep_together=options.keep_together,
        segment=options.segment,
        probes=options.probe,
        is_stored_as_read=not (function or transforms),
    )
    looks_up_paths = from_python or bool(functions)
    return Job(
        feed=feed,
        pipeline=Pipeline(
            source_options_of(options), pushdown, steps, looks_up_paths, arrangement, _episode_column(options)
        ),
        source=Storage(options.source_options),
        media=rule,
        opens_media=any(step.traits.opens_media for step in steps),
        transcodes=tuple(requests),
        changes_media=any(step.traits.changes_media for step in steps),
        is_gil_bound=any(step.traits.is_gil_bound for step in steps),
        functions=functions + feed.functions,
        format=options.format,
        shard_size=options.shard_size,
        max_rejected=options.max_rejected,
        described=described(options),
        recipe=recipe_from(options, row_filter, functions + feed.functions),
        given=frozenset(options.given),
        with_whole_episodes=partial(_with_whole_episodes, options=options, output=output),
    )


def run_job(job: Job, output: Folder, options: Options, progress: Progress, is_cache: bool = False) -> Report:
    """Write the job's dataset."""
    return write(job, output, writing_of(options, is_cache), engine_of(options), progress)
