"""Which kind of media each file of a folder is: by its name, and where that promises video, by its content."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from dsio.features.media.containers import kinds_by_content
from dsio.features.media.encoded import StoredMedia
from dsio.features.media.kinds import KINDS
from dsio.features.types import File, Video
from dsio.sources.files import SourceFile, SourceFiles, suffix
from dsio.storage.file_index import FileIndex

MEDIA_KINDS = "media kinds"  # in a plan's `shared`


@dataclass(frozen=True)
class MediaKinds:
    """Holds only the exceptions: whole extensions where it can, and single files where it must."""

    by_extension: dict[str, File | None] = field(default_factory=dict)
    by_url: dict[str, File | None] = field(default_factory=dict)

    @staticmethod
    def probe(files: FileIndex[SourceFile], extensions: Iterable[str], storage: SourceFiles) -> "MediaKinds":
        """`extensions` are all that the files have."""
        kinds = MediaKinds()
        for extension in extensions:
            if KINDS.get(extension) == Video():
                kinds._probe(files, extension, storage)
        return kinds

    def _probe(self, files: FileIndex[SourceFile], extension: str, storage: SourceFiles) -> None:
        def as_value(file: SourceFile) -> StoredMedia:
            storage.add([file])
            return StoredMedia(Video(), None, file.url, storage)

        present = files.where(lambda file: suffix(file) == extension and file.size >= 0)
        found = kinds_by_content(present.map(as_value), extension) if present else [Video()]
        if len(set(found)) > 1:
            self.by_url.update((file.url, kind) for file, kind in zip(present, found, strict=True))
        elif found[0] != Video():
            self.by_extension[extension] = found[0]

    def count(self, files: Iterable[SourceFile], extensions: Mapping[str, int]) -> Counter[File | None]:
        """The files of each kind. `extensions` counts them by those, which is nearly always enough."""
        if self.by_url:
            return Counter(map(self.of, files))
        counts: Counter[File | None] = Counter()
        for extension, count in extensions.items():
            counts[self.by_extension.get(extension, KINDS.get(extension))] += count
        return counts

    @property
    def go_by_name(self) -> bool:
        """Whether every file is what its name promises."""
        return not (self.by_extension or self.by_url)

    def of(self, file: SourceFile) -> File | None:
        """None for a file that is no media."""
        extension = suffix(file)
        return self.by_url.get(file.url, self.by_extension.get(extension, KINDS.get(extension)))
