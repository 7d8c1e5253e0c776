"""Media files stored once under media/, by the checksum of their content."""

from dsio.errors import SourceError
from dsio.storage import Folder, Storage, urls
from dsio.store import layout
from dsio.store.files import HashingUpload, fault, hash_file
from dsio.store.records import StoredFile, checksum

_HELD_IN_MEMORY = 8 * 2**20
_SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpg", b"II*\0": "tiff", b"WAVE": "wav", b"ftyp": "mp4"}


def _is_there(folder: Folder, file: StoredFile) -> bool:
    return not fault(folder, file, folder.storage.stat(folder / file.name), hashed=folder.is_local)


def copy_bytes(folder: Folder, data: bytes, name: str | None) -> StoredFile:
    extension = urls.extension(name or "") or next(
        (kind for mark, kind in _SIGNATURES.items() if mark in data[:12]), ""
    )
    content = checksum(data)
    file = StoredFile(layout.media_name(content, extension), len(data), content)
    if not _is_there(folder, file):
        folder.storage.write(folder / file.name, data)
    return file


def copy_file(folder: Folder, source: Storage, url: str, size: int) -> StoredFile:
    """A large file is read twice, for its name and then for its content, so that it is never held or staged."""
    if size <= _HELD_IN_MEMORY:
        return copy_bytes(folder, source.read(url), url)
    content = hash_file(source, url, size)
    file = StoredFile(layout.media_name(content, urls.extension(url)), size, content)
    if not _is_there(folder, file):
        upload = HashingUpload(folder.storage.upload(folder / file.name, size))
        try:
            upload.take_file(source, url, size)
            if upload.checksum != content:
                raise SourceError(f"{urls.public(url)} changed while it was being copied; run the command again")
            upload.commit()
        except BaseException:
            upload.discard()
            raise
    return file
