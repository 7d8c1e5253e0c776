"""Defines an exception for every expected failure. Any other exception is a bug."""

import difflib
from collections.abc import Iterable


class DsioError(Exception):
    """Reports an expected failure. The message names the file, the cause and the remedy."""


class OptionError(DsioError, ValueError):
    """An option or argument is wrong."""


class SourceError(DsioError):
    """The source cannot be converted as it is."""


class WrongBoundaryError(SourceError):
    """A file was split into units at guessed offsets, and a guess was wrong."""


class SplitEpisodesError(SourceError):
    """The rows are frames of episodes, and the job would hold out or shuffle them one by one."""


class BadSampleError(SourceError):
    """More samples are bad than `max_rejected` allows."""


class SchemaError(DsioError):
    """Values have no common type, or a type cannot be stored."""


class MediaError(DsioError):
    """An image, audio or video file cannot be decoded or encoded."""


class MissingDecoderError(MediaError):
    """A file that may be intact needs an optional package. This is never counted as a bad sample."""


class EmptySegmentError(MediaError):
    """A segment starts after the end of its audio."""


class DatasetError(DsioError):
    """A stored dataset is missing, damaged or in a newer format, or it conflicts with the command."""


class DamagedVersionError(DatasetError):
    """The record of a version cannot be read."""


class ClusterError(DsioError):
    """Ray cannot be reached, or its workers cannot do the job."""


class StorageError(DsioError):
    """A disk or an object store refused or failed a request."""


class MissingFileError(StorageError):
    """A file or bucket does not exist."""


class TransientError(StorageError):
    """A temporary fault persisted through all retries. This is never counted as a bad sample."""


class ThrottledError(TransientError):
    """A store asks for fewer requests."""


class AccessDeniedError(StorageError):
    """A store does not accept the credentials, or they do not allow the request."""


class TypeMismatch(DsioError):
    """One value cannot be read or stored as its type. Callers turn it into a bad sample."""


class NoSuchRow(DsioError, IndexError):
    """A row index is out of range."""


class NoSuchName(DsioError, KeyError):
    """A dataset has no such column or split."""

    __str__ = DsioError.__str__  # KeyError would put quotes around the message.


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return `; did you mean 'x'?` for the closest known name, or an empty string if none is close."""
    near = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {near[0]!r}?" if near else ""


def no_such_split(split: str | None, splits: Iterable[str]) -> NoSuchName:
    return NoSuchName(f"there is no split {split!r}; the splits are {', '.join(splits)}")
