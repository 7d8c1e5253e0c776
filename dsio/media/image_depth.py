"""Handles images with more than 8 bits per channel, which Pillow would silently clip or truncate."""

import itertools
import warnings

import numpy as np
import PIL.Image

_BITS_PER_SAMPLE = 258  # a TIFF tag
_HEADER_BYTES = 2**12
_HDR_TRANSFERS = (16, 18)  # PQ and HLG, in ITU-T H.273
_FILES_NAMED = 3
_warnings_given = itertools.count()


def is_deep(mode: str) -> bool:
    return mode.startswith(("I", "F"))


def _white(image: PIL.Image.Image, highest: float) -> float:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return 65535
    return 1 if image.mode == "F" and highest <= 1 else 255


def with_mode(image: PIL.Image.Image, mode: str) -> PIL.Image.Image:
    """Convert an image to a Pillow mode. Unlike `Image.convert`, rescale high-bit-depth values instead of clipping."""
    if not is_deep(image.mode) or is_deep(mode):
        return image.convert(mode)
    pixels = np.asarray(image, np.float32)
    lowest, highest = pixels.min(), pixels.max()
    white = _white(image, highest)
    if not 0 <= lowest <= highest <= white:
        raise ValueError(f"mode {mode!r} would clip its values, {lowest:g} to {highest:g}; read it without a mode")
    return PIL.Image.fromarray((pixels * (255 / white)).round().astype(np.uint8)).convert(mode)


def loses_bits(image: PIL.Image.Image, data: bytes) -> bool:
    """Return whether the file has more bits per channel than the 8 that Pillow gives. Call this before loading."""
    if image.format == "JPEG" or is_deep(image.mode):
        return False
    tiles = getattr(image, "tile", None)
    if image.format == "PNG" and tiles:
        return ";16" in tiles[0].args
    if image.format == "PPM" and tiles:
        return bool(tiles[0].codec_name != "raw" and image.mode == "RGB" and tiles[0].args[-1] > 255)
    if image.format == "TIFF":
        return bool(np.max(getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, 8)) > 8)
    if image.format == "AVIF" and (position := data.find(b"pixi", 0, _HEADER_BYTES)) >= 0:
        return data[position + 9] > 8
    if image.format == "JPEG2000" and (position := data.find(b"\xff\x4f\xff\x51")) >= 0:  # the SIZ marker
        return data[position + 42] & 0x7F > 7
    return bool(image.info.get("bit_depth", 8) > 8)


def is_hdr(image: PIL.Image.Image, data: bytes) -> bool:
    """Return whether the file declares the PQ or HLG transfer function, which Pillow ignores."""
    if image.format == "PNG":
        marker, offset, end = b"\0\0\0\x04cICP", 9, data.find(b"IDAT")
    elif image.format in ("AVIF", "HEIF"):
        marker, offset, end = b"colrnclx", 11, data.find(b"mdat")
    else:
        return False
    position = data.find(marker, 0, end)
    return position >= 0 and data[position + offset] in _HDR_TRANSFERS


def warn_of_lost_bits(name: str) -> None:
    """Warn that an image loses bits. Only the first few are named, so that Python drops the repeated warnings."""
    what = name if next(_warnings_given) < _FILES_NAMED else "a further picture"
    warnings.warn(
        f"{what} has more than 8 bits a channel (such as 16), and Pillow reads only the upper 8. The stored file is "
        "whole: read it with decode=False, or accept 8 bits with a mode such as Image(mode='RGB')",
        stacklevel=2,
    )
