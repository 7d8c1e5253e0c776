"""COCO: JSON files that list images, and apart from them their objects and captions."""

import json
import posixpath
import re
import tempfile
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile
from typing import IO, Any

import numpy as np

from dsio.errors import SourceError
from dsio.features.types import ClassLabel
from dsio.sources.batch import Batch
from dsio.sources.files import SourceFile, suffix
from dsio.sources.folder.manifest import Manifest, write_table
from dsio.sources.folder.survey import plan_manifests
from dsio.sources.given import given_tables
from dsio.sources.interface import Plan, PlanRequest, Source
from dsio.sources.splits import split_of_tar
from dsio.sources.table.formats import is_metadata
from dsio.sources.table.json_stream import JsonStream
from dsio.sources.table.text import file_encoding, open_text
from dsio.storage import urls

_TASK = re.compile(r"(instances|person_keypoints|captions|image_info|stuff|panoptic|labels)_?(.*)")
_JOINED = ("instances", "", "person_keypoints", "captions")  # in this order; the others only where these are absent
_MARKS = re.compile(r'"images"\s*:\s*\[\s*\{[^\]]*"file_name"|"annotations"\s*:\s*\[\s*\{.*"image_id"', re.DOTALL)
_MOST_FILES_OPENED = 50


def _id(value: Any) -> str:
    """Writers differ, even within a file, between 7, 7.0 and "7"."""
    return str(value).removesuffix(".0")


def _is_coco(request: PlanRequest, file: SourceFile) -> bool:
    with open_text(request.reading, file, file_encoding(request.reading, file)) as text:
        start = text.read(2**20)
    return start.lstrip().startswith("{") and bool(_MARKS.search(start))


def _found(request: PlanRequest) -> list[SourceFile]:
    files = request.without_media.where(lambda file: suffix(file) == "json" and file.size >= 0)
    if len(files) > _MOST_FILES_OPENED:  # most are sidecars then
        files = files.where(lambda it: re.search(r"annotations|coco|instances|captions", it.name))[:_MOST_FILES_OPENED]
    marked = {file for file in files if _is_coco(request, file)}
    # One that is named like the others and lacks the marks is damaged, which reading it will say.
    return [
        it for it in files if it in marked or (marked and re.match(r"instances_|_annotations", urls.base_name(it.name)))
    ]


def _sets(tables: list[tuple[str, SourceFile]], are_given: bool) -> dict[tuple[str, str, str], list[SourceFile]]:
    """The files about the same images, by the split that was given, their folder, and a name such as `val2017`."""
    by_set = defaultdict[tuple[str, str, str], dict[str, SourceFile]](dict)
    for split, file in tables:
        stem = urls.base_name(file.name).removesuffix(".json").removesuffix(".coco")
        task, name = match.groups() if (match := _TASK.fullmatch(stem)) else ("", stem)
        by_set[split, urls.parent(file.url), name][task] = file
    return {
        key: list(tasks.values())
        if are_given
        else [tasks[it] for it in _JOINED if it in tasks] or [*tasks.values()][:1]
        for key, tasks in by_set.items()
    }


@dataclass
class _Join:
    """The annotations wait in a temporary file, so that only their places are in memory."""

    spool: IO[bytes]
    images: dict[Any, str] = field(default_factory=dict)  # by id, as JSON
    categories: list[dict[Any, str]] = field(default_factory=list)  # of each file
    numbers: dict[Any, int] = field(default_factory=dict)  # of the image ids that annotations name
    entries: "array[int]" = field(default_factory=lambda: array("q"))  # for each: that number, its file, start and size
    faults: Counter[str] = field(default_factory=Counter)
    mask_folder: str = ""  # from that of the images

    def add(self, request: PlanRequest, file: SourceFile) -> None:
        self.categories.append({})
        with open_text(request.reading, file, file_encoding(request.reading, file)) as text:
            stream = JsonStream(text, file.name)
            for key in stream.keys():  # noqa: SIM118 - it is no dict
                if key not in ("images", "annotations", "categories") or stream.peek() != "[":
                    stream.skip()
                    continue
                for item, its_text in stream.items():
                    try:
                        self._add(key, item, its_text)
                    except (KeyError, TypeError, AttributeError):
                        raise SourceError(
                            f"{file.name} has an entry of {key} that lacks its id, name or file_name: {item!s:.80}"
                        ) from None
                    request.tick(key == "annotations")
            stream.check_ended()

    def _add(self, key: str, item: dict[str, Any], text: str) -> None:
        if key == "images":
            if "file_name" not in item:  # LVIS has only the URL, which ends in the folder and the name
                item["file_name"] = "/".join(item["coco_url"].split("/")[-2:])
                text = json.dumps(item)
            if json.loads(self.images.setdefault(_id(item["id"]), text))["file_name"] != item["file_name"]:
                raise SourceError(f"two images have the id {item['id']}; one is {item['file_name']}")
        elif key == "categories":
            self.categories[-1][_id(item["id"])] = str(item["name"])
        else:
            data, number = (
                text.encode(errors="surrogatepass"),
                self.numbers.setdefault(_id(item["image_id"]), len(self.numbers)),
            )
            self.entries.extend((number, len(self.categories) - 1, self.spool.tell(), len(data)))
            self.spool.write(data)

    def _items(self, entries: Any) -> Iterator[tuple[int, dict[str, Any]]]:
        for _, file, start, size in entries.tolist():
            self.spool.seek(start)
            item = json.loads(self.spool.read(size))
            del item["image_id"]
            yield file, item
            yield from ((file, segment) for segment in item.get("segments_info") or ())

    def _annotations(self, entries: Any) -> dict[str, Any]:
        """An instance gets what a later file says of the same id, such as its keypoints."""
        found: dict[str, Any] = {"captions": [], "objects": []}
        earlier: dict[tuple[str, str], tuple[int, dict[str, Any]]] = {}
        details: list[dict[str, Any] | None] = []  # the further keys of each caption
        for file, item in self._items(entries):
            if "segments_info" in item:  # panoptic, whose segments follow
                found["mask_name"] = f"{self.mask_folder}{item.get('file_name')}"
                continue
            if "caption" in item and "bbox" not in item:
                found["captions"].append(item["caption"])
                details.append({key: value for key, value in item.items() if key not in ("id", "caption")} or None)
                continue
            item["category"] = self.categories[file].get(_id(item.get("category_id")), item.get("category"))
            self.faults["have a category that is not listed, which is null"] += (
                "category_id" in item and not item["category"]
            )
            its_file, same = earlier.setdefault((_id(item.get("id")), str(item["category"])), (file, item))
            if its_file == file:
                found["objects"].append(item)
            else:
                same |= {key: value for key, value in item.items() if key not in same}
        return found | {"caption_details": details} if any(details) else found

    def rows(self) -> Iterator[dict[str, Any]]:
        entries = np.frombuffer(self.entries, np.int64).reshape(-1, 4)
        entries = entries[np.argsort(entries[:, 0], kind="stable")]
        starts = np.searchsorted(entries[:, 0], np.arange(len(self.numbers) + 2))
        strays = sum(starts[it + 1] - starts[it] for key, it in self.numbers.items() if key not in self.images)
        self.faults["are of an image that is not listed, and are left out"] += int(strays)
        for key, text in self.images.items():
            image, number = json.loads(text), self.numbers.get(key, len(self.numbers))
            first = {"file_name": image.pop("file_name"), "image_id": image.pop("id")}
            yield first | image | self._annotations(entries[starts[number] : starts[number + 1]])


@dataclass(frozen=True)
class _Images(Manifest):
    categories: list[str] = field(default_factory=list)  # of all splits

    def finish(self, batch: Batch) -> Batch:
        return batch.with_labels("objects", "category", ClassLabel(self.categories))


def _root(files: Iterable[SourceFile], near: str, name: str, images: dict[Any, str]) -> str | None:
    """Of the folders that hold the first images, the nearest to the annotations, or the one of the set's name."""
    wanted = [
        json.loads(text)["file_name"].replace("\\", "/").removeprefix("./") for text in islice(images.values(), 20)
    ]
    ends = tuple(f"/{it}" for it in wanted)
    roots = Counter(
        file.url[: -len(end)] for file in files if file.url.endswith(ends) for end in ends if file.url.endswith(end)
    )
    split = split_of_tar(name) or split_of_tar(urls.base_name(near))

    def fit(root: str) -> tuple[int, bool, bool, bool, int]:
        pairs = zip(root.split("/"), near.split("/"), strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        own_split = split_of_tar("/".join(root.split("/")[shared:]))
        return roots[root], root == near, urls.base_name(root) == name, split == own_split, shared

    return max(sorted(roots), key=fit, default=None)


class Coco(Source):
    """Instances, keypoints and captions of one set of images are joined."""

    title = "COCO"
    opens_archives = True
    uses = ("encoding", "metadata", "media_root")

    def recognises(self, request: PlanRequest) -> bool:
        if given := given_tables(request):
            return suffix(given[0][1]) == "json" and _is_coco(request, given[0][1])
        return not any(map(is_metadata, request.without_media)) and bool(_found(request))

    def plan(self, request: PlanRequest) -> Plan:
        given = given_tables(request)
        sets = _sets(given or [("", file) for file in _found(request)], bool(given))
        words = [
            split or split_of_tar(f"{urls.parent(files[0].name)}/{name}") for (split, _, name), files in sets.items()
        ]
        manifests, names, warnings, used, passed_over = [], dict[str, None](), [], [], list[SourceFile]()
        for word, ((split, near, name), files) in zip(words, sets.items(), strict=True):
            if not request.is_new(files[0]):
                continue
            if not split and len(sets) > 1 and (not word or words.count(word) > 1):  # they may list the same images
                word = re.sub(r"\W+", "_", name if name.strip("_") != "annotations" else urls.base_name(near)) or word
            with tempfile.TemporaryFile() as spool:
                join = _Join(spool)
                for file in files:
                    join.add(request, file)
                root = _root(request.within_reach, near, name, join.images)
                if root is None and join.images and len(sets) > 1 and not given:
                    warnings.append(f"{files[0].name} is left out: the source does not have its first images")
                    passed_over += files
                    continue
                masks = files[-1].url.removesuffix(".json") + "/"
                columns = {"file_name": "image"}
                if any(file.url.startswith(masks) for file in request.files):
                    join.mask_folder, columns["mask_name"] = posixpath.relpath(masks, root or near) + "/", "mask"
                table = write_table(request, join.rows(), files[0])
                manifests.append(_Images(table, word or "train", root or near, file_columns=columns))
            names |= dict.fromkeys(name for categories in join.categories for name in categories.values())
            warnings += [
                f"{files[0].name}: {count:,} annotations {what}" for what, count in join.faults.items() if count
            ]
            used += files
        if passed_over and not (manifests or request.skip):
            raise SourceError(f"the source does not have the images of {passed_over[0].name}; give --media-root DIR")
        plan = plan_manifests(request, [replace(it, categories=list(names)) for it in manifests], used + passed_over)
        plan.inputs = list(dict.fromkeys([*(file.input_url for file in used if request.is_new(file)), *plan.inputs]))
        plan.counts.ignored -= len(used)
        plan.warnings += warnings
        plan.why_media_is_ignored = "that no annotations list"
        return plan
