"""A picture in another format or size: upright, in its own colours, and on white where alpha cannot be kept."""

import io
from collections.abc import Callable

import PIL.Image
import PIL.ImageOps

from dsio.errors import MediaError
from dsio.features.media import image as pictures
from dsio.features.media import image_depth
from dsio.features.media.encoded import Encoded
from dsio.features.media.requests import Request

_EXTENSIONS = {"jpeg": "jpg", "png": "png", "webp": "webp"}
_REDUCING_GAP = 2  # a JPEG is decoded at a smaller size, which is quicker, but at no less than twice the wanted one


def _as_srgb(image: PIL.Image.Image, profile: bytes) -> PIL.Image.Image:
    from PIL import ImageCms

    try:
        converted = ImageCms.profileToProfile(
            image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
    except ImageCms.PyCMSError:  # a profile that does not suit the pixels says nothing about them
        converted = None
    return converted or image.convert("RGB")


def _in_storable_mode(image: PIL.Image.Image, format: str) -> PIL.Image.Image:
    """Also one in which resizing blends colours, and not palette numbers."""
    if image.mode.startswith(("I", "F")):
        try:
            return image if format == "png" and image.mode == "I;16" else image_depth.with_mode(image, "L")
        except (MediaError, ValueError):
            raise MediaError(f"its pixels ({image.mode}) have a range that {format} cannot hold") from None
    is_grey = image.mode in ("1", "L", "LA", "La")
    if not image.has_transparency_data:
        wanted = "L" if is_grey else "RGB"
        return image if image.mode == wanted else image.convert(wanted)
    if format != "jpeg":
        return image.convert("LA" if is_grey else "RGBA")
    white = PIL.Image.new("RGBA", image.size, "white")
    return PIL.Image.alpha_composite(white, image.convert("RGBA")).convert("L" if is_grey else "RGB")


def _smaller_mask(image: PIL.Image.Image, request: Request) -> tuple[bytes, str] | None:
    """Its pixels are numbers of classes or distances, so each that stays keeps its value."""
    if request.fitted(*image.size) == image.size:
        return None
    PIL.ImageOps.exif_transpose(image, in_place=True)
    format, file = "tiff" if image.mode in ("I", "F", "CMYK") else "png", io.BytesIO()
    image.resize(request.fitted(*image.size), PIL.Image.Resampling.NEAREST).save(file, format)
    return file.getvalue(), format


def transcode(
    value: Encoded, request: Request, warn: Callable[[str, str], None], is_mask: bool
) -> tuple[bytes, str] | None:
    """The bytes and their extension. None for a file that is as it was asked for."""
    with pictures.decoding(value):
        image = pictures.open_picture(value, io.BytesIO(value.read()))
        if is_mask:
            return _smaller_mask(image, request)
        size = request.fitted(*image.size)
        if size == image.size and str(image.format).lower() == request.format and image.mode != "CMYK":
            return None
        if image.format != "MPO" and getattr(image, "is_animated", False):
            warn("animated", f"--image keeps only the first frame of a picture that has several, such as {value}")
        profile = image.info.get("icc_profile")
        image.draft(None, (size[0] * _REDUCING_GAP, size[1] * _REDUCING_GAP))
        orientation = pictures.orientation(image)
        is_turned = image.format != "TIFF" and orientation > 4
        if orientation != 1:
            PIL.ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "CMYK" and profile:
            image, profile = _as_srgb(image, profile), None
        image = _in_storable_mode(image, request.format)
        image = image.resize(size[::-1] if is_turned else size, PIL.Image.Resampling.BICUBIC)
        image.info, file = {}, io.BytesIO()
        image.save(file, request.format, quality=request.quality, icc_profile=profile)
    return file.getvalue(), _EXTENSIONS[request.format]
