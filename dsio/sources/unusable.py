"""Media files that the listing already shows to be bad samples."""

from dsio.features.media.kinds import KINDS
from dsio.sources.batch import Fault
from dsio.sources.files import SourceFile, suffix

EMPTY_MEDIA = "empty file"


def fault_of_file(file: SourceFile) -> Fault | None:
    """Return the fault of a broken link or of an empty media file, which a failed download leaves. Else None."""
    if file.size < 0:
        return Fault("missing file", f"{file.name} is a link that leads nowhere")
    if file.size == 0 and suffix(file) in KINDS:
        return Fault(EMPTY_MEDIA, f"{file.name} is empty")
    return None
