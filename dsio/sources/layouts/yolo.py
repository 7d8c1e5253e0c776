"""YOLO: `images/x.jpg` goes with `labels/x.txt`, and data.yaml names the classes."""

import math
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from dsio.errors import SourceError, TypeMismatch
from dsio.features.media.kinds import kind_of
from dsio.features.types import ClassLabel, Image
from dsio.sources.batch import Batch, Fault
from dsio.sources.cards import read_yaml
from dsio.sources.files import SourceFile, suffix
from dsio.sources.folder.split_folders import split_in
from dsio.sources.interface import Plan, PlanRequest, ReadContext, Source, Unit
from dsio.sources.splits import in_usual_order, split_of_folder, split_of_tar
from dsio.sources.table.formats import is_metadata
from dsio.sources.table.text import decoded
from dsio.sources.unusable import fault_of_file
from dsio.storage import urls

_NAME_LISTS = ("classes.txt", "obj.names")
_FILES_AT_ONCE = 256
_MOST_SETTINGS_FILES = 10


def _object(line: str, names: list[str], has_keypoints: bool) -> dict[str, Any]:
    try:
        index, *numbers = map(float, line.split())
    except ValueError:
        index, numbers = 0, []
    if len(numbers) < 4 or not all(map(math.isfinite, numbers)):
        raise TypeMismatch(f"the line {line[:80]!r} is not a class and at least four numbers")
    if not (index.is_integer() and 0 <= index < len(names)):
        raise TypeMismatch(f"it has the class {index:g}, and only {len(names)} are named")
    found: dict[str, Any] = {"category": names[int(index)], "bbox": numbers[:4]}
    is_no_polygon = len(numbers) > 5 and (len(numbers) % 2 or 2 in numbers)  # 2 marks a keypoint that is seen
    if has_keypoints or is_no_polygon:
        return found | {"keypoints": numbers[4:]}
    if len(numbers) > 5:
        return found | {"bbox": None, "polygon": numbers}
    return found | ({"confidence": numbers[4]} if len(numbers) == 5 else {})


class Pictures(Unit, frozen=True, gc=False):
    """Each is its image, and then its labels if it has any."""

    is_repeatable = True

    pictures: list[list[SourceFile]]
    names: list[str]
    has_keypoints: bool

    def _rows(self, reading: ReadContext) -> Iterator[dict[str, Any] | Fault]:
        for start in range(0, len(self.pictures), _FILES_AT_ONCE):
            some = self.pictures[start : start + _FILES_AT_ONCE]
            reading.files.add(labels := [file for _, *its in some for file in its])
            contents = dict(zip(labels, reading.files.read_each([(it.url, it.size) for it in labels]), strict=True))
            for image, *its in some:
                try:
                    lines = decoded(reading, its[0], contents[its[0]]).splitlines() if its else []
                    objects = [_object(line, self.names, self.has_keypoints) for line in lines if line.strip(" \t\x1a")]
                    yield fault_of_file(image) or {"image": image.url, "objects": objects}
                except TypeMismatch as error:
                    yield Fault("malformed labels", f"{its[0].name}: {error}")

    def sample_count(self) -> int:
        return len(self.pictures)

    def read(self, reading: ReadContext) -> Iterator[Batch]:
        batches = reading.rows(self._rows(reading), [image for image, *_ in self.pictures], {"image": Image()})
        return (batch.with_labels("objects", "category", ClassLabel(self.names)) for batch in batches)


def _settings(request: PlanRequest) -> tuple[SourceFile | None, dict[str, Any]]:
    """A YAML that names classes, by preference data.yaml; or else Darknet's list of them."""
    files = request.reading.files
    yamls = [it for it in request.without_media if suffix(it) in ("yaml", "yml")]
    yamls.sort(key=lambda it: (not urls.base_name(it.name).startswith("data"), it.name.count("/")))
    for file in yamls[:_MOST_SETTINGS_FILES]:
        files.add([file])
        if isinstance((settings := read_yaml(files.read(file.url), file)).get("names"), list | dict):
            return file, settings
    for file in (it for it in request.without_media if urls.base_name(it.name) in _NAME_LISTS):
        files.add([file])
        return file, {"names": decoded(request.reading, file, files.read(file.url)).strip().splitlines()}
    return None, {}


def _names(given: list[Any] | dict[Any, Any]) -> list[str]:
    """Classes of one name are told apart by their numbers."""
    by_number = dict(enumerate(given)) if isinstance(given, list) else {int(key): it for key, it in given.items()}
    names = [str(by_number.get(number, number)).strip() for number in range(min(10**6, max(by_number, default=-1) + 1))]
    return names if len(set(names)) == len(names) else [f"{name} ({number})" for number, name in enumerate(names)]


def _listed(request: PlanRequest, file: SourceFile, settings: dict[str, Any]) -> dict[str, str]:
    """The split of each folder that data.yaml names, and of each image in a list that it names; by their URLs."""
    splits: dict[str, str] = {}
    by_url, root = {it.url: it for it in request.files if suffix(it) == "txt"}, urls.parent(file.url)
    below_root = str(settings.get("path") or "").lstrip("./")
    for key, given in settings.items():
        for path in (given if isinstance(given, list) else [given]) if split_of_folder(str(key)) and given else ():
            relative = posixpath.normpath(str(path)).lstrip("./")
            url = f"{root}/{relative}"
            entries = [url, f"{root}/{posixpath.normpath(posixpath.join(below_root, relative))}"]
            if url in by_url:
                request.reading.files.add([by_url[url]])
                text = decoded(request.reading, by_url[url], request.reading.files.read(url))
                entries += [f"{root}/{line.strip().lstrip('./')}" for line in text.splitlines()]
            splits = dict.fromkeys(entries, str(split_of_folder(key))) | splits
    return splits


def _split_of(image: SourceFile, listed: dict[str, str]) -> str | None:
    """Return the split that data.yaml gives the image or a folder above it, or else that its folders name."""
    return split_in(listed, image.url) or split_of_tar(urls.parent(image.name))


def _check_declared_splits(
    request: PlanRequest, file: SourceFile, settings: dict[str, Any], found: Collection[str | None]
) -> None:
    """Refuse a declared split that has no images, if other images got no split. `found` has None for those."""
    for key, given in settings.items():
        if split_of_folder(str(key)) in (None, *found) or not given:
            continue
        if None in found and key != "train" and given != settings.get("train"):
            request.refuse_unless_plain(
                f"{file.name} declares {key} as {given}, which is not in the source, and some images are in no split",
                "Correct its paths; to put those images in train, give --kind yolo",
            )
        elif key != "train" or None not in found:
            message = f"{file.name} declares {key}, which has no images, or only those of another split; it is left out"
            request.reading.notes.warn(f"declared {key}", message)


def _check_all_are_listed(
    request: PlanRequest, file: SourceFile, listed: dict[str, str], train: list[SourceFile]
) -> None:
    """Refuse images that would join `train`, although data.yaml lists that split and leaves them out."""
    unlisted = [image for image in train if not _split_of(image, listed)]
    if unlisted and any(split_in(listed, image.url) for image in train):
        request.refuse_unless_plain(
            f"{unlisted[0].name} is in none of the splits that {file.name} declares",
            "Add it to one; to put such images in train, give --kind yolo",
        )


def _check_labels_are_used(request: PlanRequest, texts: Iterable[SourceFile], used: Iterable[SourceFile]) -> None:
    """Refuse if there are files of labels, and none belongs to an image."""
    labels = [file for file in texts if "/labels/" in file.url and urls.base_name(file.name) not in _NAME_LISTS]
    if labels and not any(suffix(file) == "txt" for file in used):
        request.refuse_unless_plain(
            f"no image has labels: {labels[0].name} needs an image of its stem in a folder called images",
            "Rename the folder of images; to go without the labels, give --kind yolo",
        )


def _label_urls(image: SourceFile) -> list[str]:
    stem = posixpath.splitext(image.url)[0]
    return ["/labels/".join(stem.rsplit("/images/", 1)) + ".txt", stem + ".txt"]


class Yolo(Source):
    """An image without a file of labels has no objects."""

    title = "YOLO"
    opens_archives = True
    uses = ("encoding",)

    def recognises(self, request: PlanRequest) -> bool:
        has_labels = any(
            ("/labels/" in file.url and suffix(file) == "txt") or file.name.endswith("obj.names")
            for file in request.without_media
        )
        is_described = request.reading.options.metadata or any(map(is_metadata, request.without_media))
        return has_labels and not is_described and _settings(request)[0] is not None

    def plan(self, request: PlanRequest) -> Plan:
        file, settings = _settings(request)
        if file is None:
            raise SourceError("YOLO's classes are named by a data.yaml or a classes.txt, and the source has neither")
        listed, texts = _listed(request, file, settings), {it.url: it for it in request.files if suffix(it) == "txt"}
        images = [it for it in request.files if kind_of(it.name) == Image()]
        by_split, found = defaultdict[str, list[list[SourceFile]]](list), set[str | None]()
        for image in filter(request.is_new, [it for it in images if "/images/" in it.url] or images):
            found.add(split := _split_of(image, listed))
            by_split[split or "train"].append([image, *[texts[url] for url in _label_urls(image) if url in texts][:1]])
        units = [
            Pictures(split, weight, by_split[split][run], _names(settings["names"]), "kpt_shape" in settings)
            for split in in_usual_order(by_split)
            for run, weight in request.pack_groups(by_split[split])
        ]
        used = [it for pictures in by_split.values() for picture in pictures for it in picture]
        lists = [texts[url] for url in listed if url in texts]
        plan = request.plan_of(units, [*used, file, *lists] if used else [])
        if used and not request.skip:
            _check_labels_are_used(request, texts.values(), used)
            if not request.reading.options.split:
                _check_declared_splits(request, file, settings, found)
                _check_all_are_listed(request, file, listed, [image for image, *_ in by_split.get("train", ())])
        plan.why_media_is_ignored = "outside the folders called images"
        return plan
