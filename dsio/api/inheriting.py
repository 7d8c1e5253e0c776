"""Making the job for a command, with the options that it takes over from the dataset in its output."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from dsio.api.jobs import make_job
from dsio.api.recipes import name_of
from dsio.errors import DatasetError, OptionError
from dsio.options import Options
from dsio.run.exchange.arrangement import are_same_shares, in_standard_order
from dsio.run.job import Job
from dsio.sources.feed import Feed
from dsio.storage import Folder, urls
from dsio.table import recipes, versions
from dsio.table.recipes import Recipe, short_name
from dsio.table.snapshot import Snapshot

MakeFeed = Callable[[Options], Feed]


def with_standard_holdout(options: Options) -> Options:
    """Order the holdout's shares, so that the order in which they were given does not matter."""
    return replace(options, holdout=in_standard_order(options.holdout))


def job_for(make_feed: MakeFeed, options: Options, output: Folder) -> Job:
    """Return the job that these options mean for this output. `make_feed` is called with the final options."""
    dataset = versions.head(output).snapshot
    recipe = recipes.recipe_of(dataset) if dataset else {}
    own = _with_holdout_of(recipe, options)
    job = replace(make_job(make_feed(own), own, output.url), needs_train=not _repeats_holdout(recipe, own))
    if dataset is None or options.mode == "overwrite":
        return job
    if options.mode == "append":
        return _appending(job, make_feed, options, dataset, recipe) if options.recipe else job
    alternatives = list(_earlier_forms(job, make_feed, options, dataset, recipe))
    return _rerun_among(job, alternatives, dataset) if alternatives else job


def _repeats_holdout(recipe: Recipe, options: Options) -> bool:
    return options.mode != "overwrite" and are_same_shares(recipe.get("holdout", {}), dict(options.holdout))


def _with_holdout_of(recipe: Recipe, options: Options) -> Options:
    """If the dataset has the same shares, take their order, so that each row goes to the same split again."""
    if are_same_shares(recipe.get("holdout", {}), dict(options.holdout)):
        return replace(options, holdout=tuple(recipe.get("holdout", {}).items()))
    return with_standard_holdout(options)


def _inherited(job: Job, options: Options, dataset: Snapshot, recipe: Recipe) -> Recipe:
    """Return the options of the recipe that the command does not give itself."""
    names = list(recipes.PREPARING)
    if options.map is not None and short_name(name_of(options.map)) == short_name(recipe.get("map", "")):
        names.append("batch_size")
    reading = [name for name in recipes.READING if name in recipe or name in recipes.unknown_options(recipe)]
    is_known = all(name in recipe for name in reading)
    reading = reading if is_known and job.given.isdisjoint(recipes.READING) else []
    if (reading or "split" in recipe) and _is_first_source(job.feed, dataset):
        names += [*reading, "split"]
    return {name: recipe[name] for name in names if name in recipe and name not in options.given}


def _is_first_source(feed: Feed, dataset: Snapshot) -> bool:
    first = dataset.ingests(dataset.version.inputs[:1])[:1]
    return feed.operation == "convert" and [list(map(urls.identity, ingest.sources)) for ingest in first] == [
        feed.names[:100]
    ]


def _appending(job: Job, make_feed: MakeFeed, options: Options, dataset: Snapshot, recipe: Recipe) -> Job:
    if not (inherited := _inherited(job, options, dataset, recipe)):
        return job
    try:
        final = _with_holdout_of(recipe, Options.parse(inherited | options.given))
        made = make_job(make_feed(final), final, dataset.folder.url)
    except OptionError as error:
        flags = recipes.as_flags(inherited)
        raise OptionError(
            f"the recipe of {dataset.folder} ({flags}) cannot be applied: {error}. "
            "With --no-recipe, only the given options count"
        ) from None
    return replace(made, given=job.given, inherited=tuple(inherited), needs_train=not _repeats_holdout(recipe, final))


def _earlier_forms(job: Job, make_feed: MakeFeed, options: Options, dataset: Snapshot, recipe: Recipe) -> Iterator[Job]:
    """Yield the other jobs that this command was, if it was run as an append before."""
    with suppress(OptionError, DatasetError):
        if options.recipe and (appending := _appending(job, make_feed, options, dataset, recipe)) is not job:
            yield appending
    if options.holdout != job.pipeline.arrangement.holdout:  # dsio 0.1 kept the order in which shares were given
        yield make_job(job.feed, options, dataset.folder.url)


def _rerun_among(job: Job, alternatives: list[Job], dataset: Snapshot) -> Job:
    """Return the job itself, unless only one of the alternatives has appended to the dataset."""
    format = job.format or dataset.version.metadata.format
    try:
        done = [ingest.job for ingest in dataset.ingests()]
    except DatasetError:  # which the write reports
        return job
    if job.id(format) in done:
        return job
    return next((other for other in alternatives if other.id(format) in set(done) - set(done[:1])), job)
