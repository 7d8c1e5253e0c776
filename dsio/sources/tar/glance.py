"""What the first members of a tar tell of it."""

import posixpath
from dataclasses import dataclass

import numpy as np

from dsio.features.media.kinds import kind_of
from dsio.sources.files import SourceFile, SourceFiles, is_hidden
from dsio.sources.splits import split_of_folder
from dsio.sources.tar.headers import Kind, scan
from dsio.sources.tar.stream import open_tar

_BYTES = 2**20


@dataclass(frozen=True)
class Glance:
    """The names of the files that begin in its first megabyte."""

    names: list[str]
    is_packed: bool

    @staticmethod
    def at(tar: SourceFile, files: SourceFiles) -> "Glance":
        if tar.size <= 0:
            return Glance([], False)
        with open_tar(files, tar) as stream:
            buffer = np.empty(_BYTES, np.uint8)
            members = scan(buffer[: stream.fill(buffer)], 0).members
        names = members.names.filter(members.kinds != Kind.FOLDER).to_pylist()
        return Glance([name for name in map(posixpath.normpath, names) if not is_hidden(name)], stream.is_packed)

    @property
    def is_like_a_folder(self) -> bool:
        """Its files lie in folders, and seldom share a key as a WebDataset's do."""
        keys = {(folder, base.partition(".")[0]) for folder, base in map(posixpath.split, self.names)}
        return any(folder for folder, _ in keys) and len(self.names) < 1.5 * len(keys)

    def about_folders(self, tar: str) -> list[str]:
        """A warning if reading it as a WebDataset loses the splits or the classes that its folders give."""
        advice = "to read it as if it were unpacked, give --kind folder"
        if inner := next((name for name in self.names if name.endswith(".tar")), None):
            return [f"{tar} holds tars, such as {inner}; {advice}"]
        if self.names and all(name.lower().endswith((".csv", ".tsv", ".jsonl", ".parquet")) for name in self.names):
            return [f"{tar} holds tables, each of which is one value here; to read their rows, give --kind table"]
        media = [name for name in self.names if kind_of(name)]
        if split := next((part for name in media for part in name.split("/")[:-1] if split_of_folder(part)), None):
            return [f"{tar} holds the folder {split}, which sets no split in a WebDataset; {advice}"]
        if self.is_like_a_folder and any("/" in name for name in media):
            return [f"{tar} looks like a tarred folder ({media[0]}), whose folders give no labels here; {advice}"]
        return []
