"""Reads WebDataset tars."""

from dsio.sources.tar.planning import TarSource, is_tar, is_tar_name, tar_stem

__all__ = ["TarSource", "is_tar", "is_tar_name", "tar_stem"]
