"""Reads COCO: JSON files with one list of images and another of their objects and captions."""

import json
import posixpath
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile
from typing import Any

from dsio import plugins
from dsio.plugins import (
    Batch,
    ClassLabel,
    Manifest,
    Mask,
    Plan,
    PlanRequest,
    Source,
    SourceError,
    SourceFile,
    urls,
)
from dsio.sources.layouts.coco.join import AnnotationJoin
from dsio.sources.layouts.coco.shapes import Shapes

_TASK = re.compile(r"(instances|person_keypoints|captions|image_info|stuff|panoptic|labels)_?(.*)")
_JOINED = ("instances", "", "person_keypoints", "captions")  # joined in this order, into `objects` and `captions`
_SEPARATE = ("stuff", "panoptic", "labels")  # Their categories overlap with those above, so each gets its own column.
_MARKS = re.compile(r'"images"\s*:\s*\[\s*\{[^\]]*"file_name"|"annotations"\s*:\s*\[\s*\{.*"image_id"', re.DOTALL)
_MAX_OPENED = 50


def _is_coco(request: PlanRequest, file: SourceFile) -> bool:
    with plugins.open_text(request.reading, file) as text:
        start = text.read(2**20)
    return start.lstrip().startswith("{") and bool(_MARKS.search(start))


def _annotation_files(request: PlanRequest) -> list[SourceFile]:
    files = request.without_media.where(lambda file: plugins.suffix(file) == "json" and file.size >= 0)
    if len(files) > _MAX_OPENED:  # most of them are probably sidecars of single images
        files = files.where(lambda file: re.search(r"annotations|coco|instances|captions", file.name))[:_MAX_OPENED]
    marked = {file for file in files if _is_coco(request, file)}
    # A file that is named like COCO annotations but does not look like them is damaged. Reading it reports that.
    named = {file for file in files if re.match(r"instances_|_annotations", urls.base_name(file.name))}
    return [file for file in files if file in marked or file in named] if marked else []


def _columns(tasks: dict[str, SourceFile]) -> dict[SourceFile, str]:
    """Return the files to read of one image set, each with the column that its annotations go to."""
    joined = [task for task in _JOINED if task in tasks] or [*(task for task in tasks if task in _SEPARATE), *tasks][:1]
    separate = {tasks[task]: task for task in _SEPARATE if task in tasks and task not in joined}
    return {tasks[task]: "objects" for task in joined} | separate


def _image_sets(
    tables: list[tuple[str, SourceFile]], are_given: bool
) -> dict[tuple[str, str, str], dict[SourceFile, str]]:
    """Group the files that annotate the same images, by given split, folder and set name (such as `val2017`)."""
    by_set = defaultdict[tuple[str, str, str], dict[str, SourceFile]](dict)
    for split, file in tables:
        stem = urls.base_name(file.name).removesuffix(".json").removesuffix(".coco")
        task, name = match.groups() if (match := _TASK.fullmatch(stem)) else ("", stem)
        by_set[split, urls.parent(file.url), name][task] = file
    return {
        key: dict.fromkeys(tasks.values(), "objects") if are_given else _columns(tasks) for key, tasks in by_set.items()
    }


@dataclass(frozen=True)
class _Images(Manifest):
    categories: dict[str, list[str]] = field(default_factory=dict)  # by column, the category names of all splits

    def finish(self, batch: Batch) -> Batch:
        for column, names in self.categories.items():
            batch = batch.with_labels(column, "category", ClassLabel(names))
        return batch


def _present_paths(images: dict[Any, str], file_names: Container[str]) -> list[str]:
    """Return the first 20 paths whose file names the source has. An unfinished download may lack the first images."""
    paths = (json.loads(text)["file_name"].replace("\\", "/").removeprefix("./") for text in images.values())
    return list(islice((path for path in paths if path.rpartition("/")[2] in file_names), 20))


def _image_root(files: Iterable[SourceFile], near: str, name: str, paths: list[str]) -> str | None:
    """Find the folder with most of these images, or None. Ties go to `near`, then to one called `name`."""
    ends = tuple(f"/{path}" for path in paths)
    roots = Counter(
        file.url[: -len(end)] for file in files if file.url.endswith(ends) for end in ends if file.url.endswith(end)
    )
    split = plugins.split_of_path(name) or plugins.split_of_path(urls.base_name(near))

    def fit(root: str) -> tuple[int, bool, bool, bool, int]:
        pairs = zip(root.split("/"), near.split("/"), strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        own_split = plugins.split_of_path("/".join(root.split("/")[shared:]))
        return roots[root], root == near, urls.base_name(root) == name, split == own_split, shared

    return max(sorted(roots), key=fit, default=None)


class Coco(Source):
    """Reads COCO, joining the instances, keypoints and captions of each set of images."""

    title = "COCO"
    opens_archives = True
    uses = ("encoding", "metadata", "media_root")
    tar_member_pattern = r"annotations/\w+\.json|_annotations\.coco\.json|(train|val)201[47]/"

    def recognises(self, request: PlanRequest) -> bool:
        if given := plugins.given_tables(request):
            return plugins.suffix(given[0][1]) == "json" and _is_coco(request, given[0][1])
        return not any(map(plugins.is_metadata, request.without_media)) and bool(_annotation_files(request))

    def plan(self, request: PlanRequest) -> Plan:
        given = plugins.given_tables(request)
        sets = _image_sets(given or [("", file) for file in _annotation_files(request)], bool(given))
        words = [
            split or plugins.split_of_path(f"{urls.parent(next(iter(files)).name)}/{name}")
            for (split, _, name), files in sets.items()
        ]
        manifests, warnings, used, skipped, descriptions = [], [], [], list[SourceFile](), []
        names, shapes, has_masks = defaultdict[str, dict[str, None]](dict), Shapes(), False
        file_names = {file.url.rpartition("/")[2] for file in request.reachable_files}
        for word, ((split, near, name), by_file) in zip(words, sets.items(), strict=True):
            files = list(by_file)
            if not request.is_new(files[0]):
                continue
            if not split and len(sets) > 1 and (not word or words.count(word) > 1):  # they may list the same images
                word = re.sub(r"\W+", "_", name if name.strip("_") != "annotations" else urls.base_name(near)) or word
            with tempfile.TemporaryFile() as spool:
                join = AnnotationJoin(spool, shapes, list(by_file.values()))
                for file in files:
                    join.add(request, file)
                present = _present_paths(join.images, file_names)
                root = _image_root(request.reachable_files, near, name, present)
                if not present and join.images and len(sets) > 1 and not given:
                    warnings.append(f"{files[0].name} is left out: the source has none of its images")
                    skipped += files
                    continue
                panoptic = next((file for file in files if "panoptic" in urls.base_name(file.name)), files[-1])
                masks = panoptic.url.removesuffix(".json") + "/"
                columns = {"file_name": "image"}
                if any(file.url.startswith(masks) for file in request.files):
                    join.mask_folder, columns["mask_name"] = posixpath.relpath(masks, root or near) + "/", "mask"
                    has_masks = True
                table = plugins.write_table(request, join.rows(), files[0])
                manifests.append(_Images(table, word or "train", root or near, file_columns=columns))
            for column, categories in zip(join.columns, join.categories, strict=True):
                names[column] |= dict.fromkeys(categories.values())
            warnings += [
                f"{files[0].name}: {count:,} annotations {what}" for what, count in join.problems.items() if count
            ]
            used += files
            descriptions.append(join.description())
        if skipped and not (manifests or request.skip):
            raise SourceError(f"the source does not have the images of {skipped[0].name}; give --media-root DIR")
        manifests = [
            replace(manifest, categories={column: list(names[column]) for column in names}) for manifest in manifests
        ]
        plan = plugins.plan_manifests(request, manifests, used + skipped)
        plan.inputs = list(dict.fromkeys([*(file.input_url for file in used if request.is_new(file)), *plan.inputs]))
        plan.counts.ignored -= len(used)
        plan.warnings += warnings
        plan.source_metadata = descriptions
        plan.annotations = shapes.types() | ({"mask": Mask()} if has_masks else {})
        plan.why_media_is_ignored = "that no annotations list"
        return plan
