"""What the name of a file that dsio does not read says about it: that it is harmless, or which format it has."""

import posixpath
import re

from dsio.sources.files import SourceFile, suffix

MOST_ILLUSTRATIONS = 100

_ILLUSTRATION = re.compile(r"(^|/)(assets|docs?|figures?|figs)/|banner|logo|teaser|overview|preview", re.IGNORECASE)
_FORMATS = {
    extension: name
    for name, extensions in {
        "a Kaldi folder": "scp ark",
        "Praat's TextGrid alignments": "textgrid",
        "RTTM speaker turns": "rttm",
        "subtitles": "srt vtt ass ssa sbv ttml lrc",
        "transcripts": "lab stm ctm trn trs eaf cha phn wrd",
        "MATLAB data": "mat",
        "HDF5 data": "h5 hdf5 hdf he5",
        "a spreadsheet": "xlsx xls ods",
        "pickled data": "pkl pickle",
        "NumPy arrays": "npy npz",
        "a Lance dataset": "lance",
        "Avro records": "avro",
        "an ORC table": "orc",
        "an LMDB or SQLite database": "mdb lmdb sqlite sqlite3",
        "MosaicML's MDS shards": "mds",
        "MXNet's RecordIO data": "rec",
        "DICOM or NIfTI scans": "dcm nii",
    }.items()
    for extension in extensions.split()
}
_RECORDS = re.compile(r"\.(tfrecords?|tfrec|record|array_record)($|[-.])")
_KALDI_NAMES = ("utt2spk", "spk2utt")
_HARMLESS_SUFFIXES = frozenset(
    # documents; code and settings; checksums and indexes; what cameras and editors leave; model weights
    "md rst pdf doc docx rtf tex bib cff html htm url "  # noqa: SIM905
    "py pyc ipynb sh bat ps1 pl r m js ts c cpp h java lua css toml ini cfg conf lock log "
    "md5 sha1 sha256 sha512 sfv crc sig asc torrent idx index "
    "xmp aae thm bak tmp cache ckpt safetensors onnx".split()
)
_HARMLESS_NAME = re.compile(
    r"read_?me|licen[cs]|copying|copyright|citation|change_?log|checksum|(md5|sha\d*)(sums?)?\b|sample_?submission"
    r"|^(notice|authors|contributors|credits|attribution|acknowledg|terms|requirements|makefile|dockerfile|thumbs\.db"
    r"|dataset[-_](infos?|dict|metadata)\.json|(config|state|sizes|shardindex|_info|package)\.json|.*croissant"
    r"|(model|weights|checkpoint)\b|_(success|committed|started|(common_)?metadata$))",
    re.IGNORECASE,
)


def is_harmless(file: SourceFile) -> bool:
    """Tell whether the file cannot hold annotations: a README, a licence, a script, a checksum list and the like."""
    name = posixpath.basename(file.name)
    return file.size <= 0 or suffix(file) in _HARMLESS_SUFFIXES or bool(_HARMLESS_NAME.search(name))


def is_illustration(file: SourceFile) -> bool:
    """Tell whether a media file is named like one that illustrates a README."""
    return bool(_ILLUSTRATION.search(file.name))


def unreadable_format(file: SourceFile) -> str | None:
    """Name the file's format, if it is a well-known one for data or annotations that dsio cannot read."""
    name = posixpath.basename(file.name).lower().removesuffix(".gz")
    if _RECORDS.search(name):
        return "TFRecord data"
    if name in _KALDI_NAMES:
        return _FORMATS["scp"]
    return _FORMATS.get(name.rpartition(".")[2]) if "." in name else None
