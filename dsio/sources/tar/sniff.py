"""Detects what a tar contains from the names of its first members."""

import posixpath
import re
from dataclasses import dataclass

import numpy as np

from dsio.errors import SourceError
from dsio.media.kinds import kind_of
from dsio.sources.files import SourceFile, SourceFiles, is_hidden
from dsio.sources.splits import is_container, split_of_folder
from dsio.sources.tar.headers import Kind, scan
from dsio.sources.tar.planning import tar_stem
from dsio.sources.tar.stream import open_tar

_SNIFFED_BYTES = 2**20


@dataclass(frozen=True)
class SniffedTar:
    """Lists the files that begin in the first megabyte of a tar."""

    names: list[str]
    is_compressed: bool

    @staticmethod
    def of(tar: SourceFile, files: SourceFiles) -> "SniffedTar":
        if tar.size <= 0:
            return SniffedTar([], False)
        with open_tar(files, tar) as stream:
            buffer = np.empty(_SNIFFED_BYTES, np.uint8)
            members = scan(buffer[: stream.fill(buffer)], 0).members
        names = members.names.filter(members.kinds != Kind.FOLDER).to_pylist()
        visible = [name for name in map(posixpath.normpath, names) if not is_hidden(name)]
        return SniffedTar(visible, stream.is_compressed)

    @property
    def looks_like_folder(self) -> bool:
        """Returns whether the files are in folders and, unlike those of a WebDataset, seldom share a key."""
        keys = {(folder, base.partition(".")[0]) for folder, base in map(posixpath.split, self.names)}
        return any(folder for folder, _ in keys) and len(self.names) < 1.5 * len(keys)

    def _labelled_member(self, tar: SourceFile, tar_count: int) -> str | None:
        """Return a media member whose folder or tar seems to name a class, or None. A shard's folder is no class."""
        media, stem = [name for name in self.names if kind_of(name)], tar_stem(tar)
        if tar_count > 1 and re.fullmatch(r"n\d{8}", stem) and media == self.names:  # ImageNet has one tar per class.
            return next(iter(media), None)

        def is_class(folder: str) -> bool:
            is_shard_folder = tar_count > 1 and folder == stem and re.search(r"\d", stem)
            return not (is_shard_folder or is_container(folder) or split_of_folder(folder))

        in_classes = (name for name in media if any(map(is_class, name.split("/")[:-1])))
        return next(in_classes, None) if self.looks_like_folder else None

    def check_is_webdataset(self, tar: SourceFile, tar_count: int) -> None:
        """Refuse a tar whose labels or rows would be lost if it were read as a WebDataset."""
        plain = "to read it as a WebDataset, --kind tar"
        advice = f"To read it as if it were unpacked, give --kind folder; {plain}"
        if self.names and all(name.endswith(".tar") for name in self.names):
            raise SourceError(f"{tar.name} holds tars, such as {self.names[0]}. {advice}")
        data = [name for name in self.names if not posixpath.basename(name).upper().startswith(("README", "LICEN"))]
        if data and all(name.lower().endswith((".csv", ".tsv", ".jsonl", ".parquet")) for name in data):
            raise SourceError(f"{tar.name} holds tables. To read their rows, give --kind table; {plain}")
        if example := self._labelled_member(tar, tar_count):
            raise SourceError(
                f"{tar.name} looks like a tarred folder ({example}), whose labels and splits would be lost. {advice}"
            )
