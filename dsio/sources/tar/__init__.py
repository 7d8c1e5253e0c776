"""WebDataset tars."""

from dsio.sources.tar.planning import TarSource, is_tar

__all__ = ["TarSource", "is_tar"]
