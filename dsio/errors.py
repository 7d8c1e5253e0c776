"""Every expected failure. Anything else that is raised is a bug."""

import difflib
from collections.abc import Iterable


class DsioError(Exception):
    """An expected failure, whose message names the file, the cause and the way out."""


class OptionError(DsioError, ValueError):
    """An option or argument is wrong."""


class SourceError(DsioError):
    """The source cannot be converted as it is."""


class WrongCutError(SourceError):
    """A file was cut into units by a guess, and that did not hold."""


class SplitEpisodesError(SourceError):
    """The rows are frames of episodes, and the job would hold out or shuffle them one by one."""


class BadSampleError(SourceError):
    """More samples are bad than `max_rejected` allows."""


class SchemaError(DsioError):
    """Values have no common type, or a type cannot be stored."""


class MediaError(DsioError):
    """A picture, sound or video cannot be decoded or encoded."""


class MissingDecoderError(MediaError):
    """An optional package is needed for a file that may well be whole. It is never counted as a bad sample."""


class EmptySegmentError(MediaError):
    """A segment starts after the end of its sound."""


class DatasetError(DsioError):
    """A stored dataset is absent, damaged, in the way, or of a newer format."""


class DamagedVersionError(DatasetError):
    """The record of a version cannot be read."""


class ClusterError(DsioError):
    """Ray cannot be reached, or its workers cannot do the job."""


class StorageError(DsioError):
    """A disk or an object store refused or failed a request."""


class MissingFileError(StorageError):
    """A file or bucket does not exist."""


class TransientError(StorageError):
    """A passing fault outlasted its retries. It is never counted as a bad sample."""


class ThrottledError(TransientError):
    """A store asks for fewer requests."""


class AccessDeniedError(StorageError):
    """A store does not accept the credentials, or they do not allow the request."""


class TypeMismatch(DsioError):
    """One value cannot be read or stored as its type. Callers turn it into a bad sample."""


class NoSuchRow(DsioError, IndexError):
    """An index lies outside a dataset."""


class NoSuchName(DsioError, KeyError):
    """A dataset has no such column or split."""

    __str__ = DsioError.__str__  # KeyError's would put quotes around the message


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of a message about a name that is not known."""
    near = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {near[0]!r}?" if near else ""


def no_such_split(split: str | None, splits: Iterable[str]) -> NoSuchName:
    """The error for a split that a dataset lacks."""
    return NoSuchName(f"there is no split {split!r}; the splits are {', '.join(splits)}")
