"""Tars as units: small ones packed together, and a large local one spread over several."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np

from dsio.errors import OptionError, SourceError
from dsio.features.types import Columns
from dsio.sources.batch import Batch
from dsio.sources.context import Context
from dsio.sources.files import SourceFile
from dsio.sources.ledger import Ledger
from dsio.sources.plan import Packer, Plan, Tick, Unit, unit_target
from dsio.sources.splits import DEFAULT, in_usual_order, split_of_folder, split_of_tar
from dsio.sources.tar.findings import Findings
from dsio.sources.tar.indexed import index_samples
from dsio.sources.tar.reading import TarPart, read_tar
from dsio.sources.tar.small import read_parts
from dsio.sources.tar.stream import open_tar
from dsio.storage import urls
from dsio.storage.parallel import in_threads

_TAR_NAME = re.compile(r"\.(tar|tgz|tbz2?|txz|tzst|tar\.(gz|bz2|xz|zstd?))$", re.IGNORECASE)
_LARGE_SHARE = 1 / 6  # the driver reads the headers of larger tars, so of five at most


def is_tar(file: SourceFile) -> bool:
    return _TAR_NAME.search(file.name) is not None


class TarUnit(Unit, frozen=True, gc=False):
    parts: tuple[TarPart, ...]

    def batches(self, context: Context) -> Iterator[Batch]:
        return read_parts(context, self.parts)


def plan_tars(context: Context, tars: list[SourceFile], skip: set[str], tick: Tick) -> Plan:
    options = context.options
    if options.keep_together:
        raise OptionError("--keep-together works on the rows of a metadata file, and this source is tars")
    for tar in tars:
        if tar.size < 0:
            raise SourceError(f"{tar.url} is a link that leads nowhere")
    splits = [options.split or split_of_tar(tar.name) for tar in tars]
    plan = Plan([], [])
    if not all(splits):
        if set(splits) - {None, DEFAULT}:
            plan.warnings.append(
                f"{tars[splits.index(None)].name} names no split, though other tars do; all are in {DEFAULT!r}"
            )
        splits = [DEFAULT] * len(tars)
    if (
        len(tops := {tar.name.partition("/")[0] for tar in tars if split_of_folder(tar.name.partition("/")[0])})
        > len(set(splits))
        > 1
    ):
        plan.warnings.append(
            f"the folders {', '.join(sorted(tops))} make only the splits {', '.join(in_usual_order(map(str, splits)))}"
        )
    chosen = [(tar, str(split)) for tar, split in zip(tars, splits, strict=True) if tar.input[0] not in skip]
    plan.splits, plan.inputs = in_usual_order(split for _, split in chosen), [tar.input for tar, _ in chosen]
    total = sum(tar.size for tar, _ in chosen)
    target = unit_target(total, options.shard_size)
    is_large = [not context.streaming and tar.size > max(2 * target, _LARGE_SHARE * total) for tar, _ in chosen]
    large = [tar for (tar, _), chosen_for_cut in zip(chosen, is_large, strict=True) if chosen_for_cut]
    pieces = dict(zip(large, in_threads(lambda tar: _cut(context, tar, target, tick), large), strict=True))
    for split in plan.splits:
        parts = [
            piece for tar, its in chosen if its == split for piece in pieces.get(tar) or [(TarPart(tar), tar.size)]
        ]
        packer: Packer[slice] = Packer(target)
        packer.add(np.array([weight for _, weight in parts]), slice)
        plan.units += [TarUnit(split, weight, tuple(part for part, _ in parts[run])) for (run,), weight in packer]
    if chosen and not context.streaming:
        plan.features = _sampled_features(context, chosen[0][0])
    return plan


def _cut(context: Context, tar: SourceFile, target: int, tick: Tick) -> list[tuple[TarPart, int]]:
    """Ranges of whole samples, with their weights. Nothing for a tar that must stay whole."""
    if not urls.is_local(tar.url):
        return []
    with open_tar(context.files, tar) as stream:
        if stream.is_packed:
            return []
        samples, end = index_samples(context, stream.file, Findings(context, tar))
    tick(len(samples.members))
    members = samples.members
    in_order = samples.are_adjacent and members.links.null_count == len(members) and not samples.repeated
    is_plain = in_order and not members.kinds.any() and members.sizes.max(initial=0) < 2**30
    if len(samples) < 3 or (end.damage and not is_plain):
        return []
    samples = samples.sorted()
    reached = np.cumsum(np.bincount(samples.sample, samples.members.sizes + 1024))
    count = min(len(samples), math.ceil(tar.size / target))
    cuts = np.searchsorted(reached, np.arange(1, count) * reached[-1] / count, "right")
    cuts = np.unique(cuts.clip(1, len(samples) - 2)).tolist()  # the last range keeps a whole sample to judge damage by
    if is_plain:
        bounds = [0, *members.headers[np.searchsorted(samples.sample, cuts)].tolist(), tar.size]
        return [
            (TarPart(tar, start, stop if stop < tar.size else None), stop - start) for start, stop in pairwise(bounds)
        ]
    context.ledger.counts.ignored += len(samples.strays)
    runs = [samples.slice(start, stop).members for start, stop in pairwise([0, *cuts, len(samples)])]
    return [(TarPart(tar, members=run.to_bytes()), int(run.sizes.sum()) + 1024 * len(run)) for run in runs]


def _sampled_features(context: Context, tar: SourceFile) -> Columns:
    """Of the first batch. Units that start from them seldom differ, and can parse JSON in bulk from the start."""
    trial = replace(context, ledger=Ledger(), filter=None, features={}, seen=set(), streaming=True)
    with suppress(SourceError):  # the unit will meet it too, and say more
        next(read_tar(trial, TarPart(tar)), None)
    return trial.features
