"""The one door to disks and object stores."""

from dsio.storage.backend import FileInfo, Upload
from dsio.storage.storage import Folder, Storage

__all__ = ["FileInfo", "Folder", "Storage", "Upload"]
