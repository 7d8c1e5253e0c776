"""Reads and writes files on local disks and in remote stores. No other package uses fsspec."""

from dsio.storage.backend import FileInfo, Upload
from dsio.storage.storage import Folder, Storage

__all__ = ["FileInfo", "Folder", "Storage", "Upload"]
