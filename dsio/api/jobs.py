"""Builds a job from parsed options, and runs it."""

import dataclasses
import inspect
import pkgutil
from functools import partial
from typing import Any

from dsio import user_code
from dsio.api.recipes import recipe_from, recorded_options
from dsio.errors import OptionError
from dsio.filters import RowFilter
from dsio.media.transcode.settings import TranscodeSettings
from dsio.ops.convert.job import Job
from dsio.ops.convert.pipeline import Pipeline
from dsio.ops.convert.write import write
from dsio.ops.exchange.arrangement import Arrangement
from dsio.options import Options
from dsio.options.engine import EngineOptions
from dsio.options.map_arguments import arguments_for
from dsio.options.read import ReadOptions
from dsio.options.write import WriteOptions
from dsio.runtime.progress import Progress
from dsio.runtime.report import Report
from dsio.schema import annotations
from dsio.schema.types import Audio, Box, Columns, File, Image, Video
from dsio.sources.columns import Pushdown
from dsio.sources.feed import Feed
from dsio.steps.annotations.annotate import Annotate, AnnotateResults
from dsio.steps.annotations.convert import ConvertShapes, MatchUntypedShapes
from dsio.steps.annotations.resize import ResizeAnnotations
from dsio.steps.clip import MakeClips
from dsio.steps.conform import Conform, ConformMedia
from dsio.steps.fetch import Fetch
from dsio.steps.filter import Filter
from dsio.steps.interface import Phase, Step, main_method
from dsio.steps.map import Map
from dsio.steps.place_media import PlaceMedia
from dsio.steps.probe import SUFFIX, RefreshProbe
from dsio.steps.sample_keys import SampleKeys
from dsio.steps.segment import MakeSegments
from dsio.steps.select import Select
from dsio.storage import Folder, Storage
from dsio.storage.store_options import StoreOptions
from dsio.table import versions
from dsio.table.media_rule import MediaRule

_EPISODE = "episode_index"  # LeRobot's column


def load_map(options: Options) -> tuple[Any, Options]:
    """Return the user's map with `map_args` bound to it, and the options with those arguments in their final types."""
    function = user_code.load(options.map, "--map")
    if not callable(function):
        raise OptionError(f"{function!r} is not a function")
    if not options.map_args:
        return function, options
    arguments = arguments_for(function, options.map_args, is_class=user_code.class_of(function) is not None)
    return user_code.WithArguments(function, **arguments), dataclasses.replace(options, map_args=arguments)


def _load_step(given: Any) -> Step:
    """Return a `Step` instance for a value of `--step`: an instance, a subclass, or the `module:name` of either."""
    step = user_code.load(given, "--step")
    if isinstance(step, type) and issubclass(step, Step):
        step = step()
    if not isinstance(step, Step):
        raise OptionError(f"--step takes a dsio.Step or a subclass of it, not {given!r}")
    return step


def _step_from_options(class_path: str, options: Options) -> Step:
    """Instantiate the step at `module:Class`, passing each constructor parameter the option of the same name."""
    step_class: type[Step] = pkgutil.resolve_name(class_path)
    return step_class(**{name: getattr(options, name) for name in inspect.signature(step_class).parameters})


def _why_rows_must_align(options: Options) -> str:
    """Return why a batched map must return one row for each input row, or an empty string if it need not."""
    if options.keep_together:
        return "--keep-together must know the sample of each. Leave out --batch-size"
    if options.holdout and not options.holdout_by:
        return "--holdout must know the sample of each. Return a column that tells it, and name that with --holdout-by"
    return ""


def map_step(function: Any, options: Options, encoded_later: tuple[type[File], ...], is_last: bool) -> Map:
    """Wrap the user's map in a step. If `--cpus` or `--gpus` is not given, a class's attribute of that name is used."""
    map_class = user_code.class_of(function)
    whole, annotated = annotations.split_declared(options.features)
    return Map(
        function,
        whole,
        is_last,
        batch_size=options.batch_size,
        timeout=options.map_timeout,
        cpus=getattr(map_class, "cpus", 1) if options.cpus is None else options.cpus,
        gpus=getattr(map_class, "gpus", 0) if options.gpus is None else options.gpus,
        encoded_later=encoded_later,
        why_rows_must_align=_why_rows_must_align(options),
        annotated=frozenset(annotated),
    )


def transcode_settings(options: Options) -> dict[type[File], TranscodeSettings]:
    by_kind = {Image: options.image, Audio: options.audio, Video: options.video}
    return {kind: settings for kind, settings in by_kind.items() if settings}


def _episode_column(options: Options) -> str | None:
    """Return the source's name for `episode_index` if a shuffle or holdout would break episodes up, or else None."""
    moves_single_rows = options.shuffle is not None or (options.holdout and not options.holdout_by)
    if options.keep_together or not moves_single_rows:
        return None
    return next((old for old, new in options.rename.items() if new == _EPISODE), _EPISODE)


def _clips(options: Options, runs_user_code: bool) -> MakeClips | None:
    if not options.clip:
        return None
    sample_keys = SampleKeys(options.keep_together, options.clip) if options.holdout else None
    arranged_by = (None, None) if runs_user_code else (options.dedupe, options.holdout_by)
    return MakeClips(options.clip, options.columns, options.rename, sample_keys, *arranged_by)


def _check_holdout_of_clips(feed: Feed, options: Options) -> None:
    """Refuse to hold out single rows of a dataset that `--clip` made, whose rows no longer tell their recording."""
    if not options.holdout or options.keep_together:
        return
    column = next((old for old, new in options.rename.items() if new == options.holdout_by), options.holdout_by)
    for split in feed.stored:
        if column and column != "__key__" and not isinstance(split.rows.features.get(column), Audio | Video):
            continue  # Only those columns are known to differ between the clips of a recording.
        snapshot = versions.read(split.folder, split.version) if split.folder and split.version else None
        if snapshot and "clip" in (snapshot.version.metadata.recipe or {}):
            raise OptionError(
                f"the rows of {split.folder} are clips, so --holdout would put clips of one recording into several "
                "splits. Give --holdout together with --clip when you convert the recordings, or give --holdout-by "
                "with a column that all clips of a recording share, unlike their audio, video or key"
            )


def _with_whole_episodes(job: Job, options: Options, output: str | None) -> Job:
    """Rebuild the job with `keep_together` set to the episode column, without changing the job's id."""
    grouped = make_job(job.feed, dataclasses.replace(options, keep_together=job.pipeline.episode_column), output)
    return dataclasses.replace(
        job, pipeline=grouped.pipeline, functions=grouped.functions, with_whole_episodes=None, same_as=job
    )


def _stored_types(options: Options) -> Columns:
    """Return the types that `--features` gives to whole columns, with their boxes in the convention of `--boxes`."""
    whole, wanted = annotations.split_declared(options.features)[0], options.boxes
    converted: Columns = annotations.replace_fields(
        whole, lambda _, found: dataclasses.replace(wanted, of=found.of) if wanted and isinstance(found, Box) else found
    )
    return converted


def make_job(feed: Feed, options: Options, output: str | None) -> Job:
    """Build the job that reads `feed`, with its pipeline of steps. `output` is the dataset's URL, or None to stream."""
    has_filter = options.filters is not None and not (isinstance(options.filters, list | tuple) and not options.filters)
    row_filter = RowFilter(options.filters) if has_filter else None
    function, options = (None, options) if options.map is None else load_map(options)
    user_steps = list(map(_load_step, options.steps))
    option_steps = [_step_from_options(path, options) for path in options.step_classes()]
    transforms = user_steps + [step for step in option_steps if step.traits.phase is Phase.TRANSFORM]
    functions = [*([function] if function else []), *map(main_method, user_steps)]
    runs_user_code = bool(function or transforms)
    from_python, rule = feed.operation == "save", MediaRule(options.media, output)
    first_column = options.columns[0] if options.columns else ""
    transcodes = transcode_settings(options)
    embeds = options.media == "embed" and output is not None
    asked_for = [*(row_filter.names if row_filter else ()), *(options.columns or ())]
    # Media is probed before the filter if the filter, the columns or later code may use the results.
    probes_first = options.probe and (runs_user_code or any(SUFFIX in name for name in asked_for))
    rename = {old + SUFFIX: new + SUFFIX for old, new in options.rename.items() if probes_first} | options.rename
    arrangement = Arrangement(options.dedupe, options.holdout, options.holdout_by, options.shuffle, feed.scattered)
    if arrangement and output is None:
        raise OptionError("dedupe, holdout and shuffle need all rows at once, so they do not go with streaming=True")
    _check_holdout_of_clips(feed, options)
    segments = MakeSegments(*options.segment) if options.segment else None
    clips = _clips(options, runs_user_code)
    declared, annotated = _stored_types(options), annotations.split_declared(options.features)[1]
    corrects_layout, reads_pictures = "features" in options.given, options.media != "reference"
    steps: list[Step] = [
        Filter(row_filter, options.keep_together, segments, probes_first, clips),
        Annotate({} if runs_user_code else annotated, options.rename, corrects_layout, reads_pictures),
        *([Select(options.columns, rename)] if options.columns or options.rename else []),
        *([map_step(function, options, tuple(transcodes), is_last=not transforms)] if function else []),
        *user_steps,
        *([ConformMedia(declared)] if user_steps and declared and (transcodes or options.probe) else []),
        ConvertShapes(options.boxes, options.check_media, annotated),
        *([ResizeAnnotations(options.image, options.video, declared)] if transcodes else []),
        *option_steps,
        *([AnnotateResults(annotated)] if runs_user_code and annotated else []),
        *([RefreshProbe()] if (transcodes or clips) and not options.probe else []),
        MatchUntypedShapes(),
        Conform(declared, options.rename.get(first_column, first_column), extracts_segments=embeds),
        PlaceMedia(rule, options.check_media, looks_up_beside_bytes=from_python),
    ]
    if any(step.traits.opens_media for step in steps):
        steps.append(Fetch(tuple(kind for step in steps for kind in step.traits.reads_whole)))
    steps.sort(key=lambda step: step.traits.phase)
    pushdown = Pushdown(
        columns=options.columns,
        rename=options.rename,
        declared=declared,
        annotations=annotated,
        filter=row_filter,
        keep_together=options.keep_together,
        segment=options.segment,
        probes=options.probe,
        is_stored_as_read=not runs_user_code,
    )
    reading = options.group(ReadOptions)
    return Job(
        feed=feed,
        pipeline=Pipeline(reading, pushdown, steps, from_python, arrangement, _episode_column(options), user_steps),
        source=Storage(StoreOptions(options.source_options, feed.commits)),
        media=rule,
        opens_media=any(step.traits.opens_media for step in steps),
        transcodes=tuple(transcodes),
        changes_media=any(step.traits.changes_media for step in steps),
        is_gil_bound=any(step.traits.is_gil_bound for step in steps),
        functions=functions + feed.functions,
        format=options.format,
        shard_size=options.shard_size,
        max_rejected=options.max_rejected,
        described=recorded_options(options),
        recipe=recipe_from(options, row_filter, functions + feed.functions),
        given=frozenset(options.given),
        with_whole_episodes=partial(_with_whole_episodes, options=options, output=output),
    )


def run_job(job: Job, output: Folder, options: Options, progress: Progress) -> Report:
    return write(job, output, options.group(WriteOptions), options.group(EngineOptions), progress)
