"""Which kind of media each file of a folder is: by its name, and where that promises video, by its content."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dsio.features.media.containers import kinds_by_content
from dsio.features.media.encoded import Encoded
from dsio.features.media.kinds import KINDS
from dsio.features.types import File, Video
from dsio.sources.files import SourceFile, SourceFiles, suffix

MEDIA_KINDS = "media kinds"  # in a plan's `shared`


@dataclass(frozen=True)
class MediaKinds:
    """Holds only the exceptions: whole extensions where it can, and single files where it must."""

    by_extension: dict[str, File | None] = field(default_factory=dict)
    by_url: dict[str, File | None] = field(default_factory=dict)

    @staticmethod
    def probe(files: Mapping[str, list[SourceFile]], storage: SourceFiles) -> "MediaKinds":
        """`files` are by their extension."""
        kinds = MediaKinds()
        for extension, alike in files.items():
            if KINDS.get(extension) != Video() or not (present := [file for file in alike if file.size >= 0]):
                continue
            storage.add(present)
            found = kinds_by_content([Encoded(Video(), None, file.url, storage) for file in present], extension)
            if len(set(found)) > 1:
                kinds.by_url.update((file.url, kind) for file, kind in zip(present, found, strict=True))
            elif found[0] != Video():
                kinds.by_extension[extension] = found[0]
        return kinds

    @property
    def go_by_name(self) -> bool:
        """Whether every file is what its name promises."""
        return not (self.by_extension or self.by_url)

    def of(self, file: SourceFile) -> File | None:
        """None for a file that is no media."""
        extension = suffix(file)
        return self.by_url.get(file.url, self.by_extension.get(extension, KINDS.get(extension)))
