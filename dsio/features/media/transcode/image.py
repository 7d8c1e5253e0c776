"""A picture in another format or size: upright, in its own colours, and on white where alpha cannot be kept."""

import io
from contextlib import suppress

import numpy as np
import PIL.Image
import PIL.ImageOps
import PIL.ImageSequence

from dsio import limits
from dsio.errors import MediaError
from dsio.features.media import image as pictures
from dsio.features.media import image_depth
from dsio.features.media.encoded import StoredMedia
from dsio.features.media.requests import TranscodeSettings
from dsio.features.media.transcode import image_frames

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


def _from_deep_grey(image: PIL.Image.Image, format: str, value: StoredMedia) -> PIL.Image.Image:
    """Return 16 bits with the same numbers for PNG, and 8 bits that are scaled for a lossy format."""
    if format == "png":
        pixels = np.asarray(image)
        if np.array_equal(pixels, pixels.clip(0, 2**16 - 1).round()):
            return PIL.Image.fromarray(pixels.astype(np.uint16))
    else:
        with suppress(ValueError):
            return image_depth.with_mode(image, "L")
    raise MediaError(
        f"{value} has pixel values ({image.mode}) that {format} cannot hold. Leave out --image to keep them"
    )


def _in_storable_mode(image: PIL.Image.Image, format: str, value: StoredMedia) -> PIL.Image.Image:
    """Also one in which resizing blends colours, and not palette numbers."""
    if image.mode.startswith(("I", "F")):
        return _from_deep_grey(image, format, value)
    is_grey = image.mode in ("1", "L", "LA", "La")
    if not image.has_transparency_data:
        wanted = "L" if is_grey else "RGB"
        return image if image.mode == wanted else image.convert(wanted)
    if format != "jpeg":
        return image.convert("LA" if is_grey else "RGBA")
    white = PIL.Image.new("RGBA", image.size, "white")
    return PIL.Image.alpha_composite(white, image.convert("RGBA")).convert("L" if is_grey else "RGB")


def _smaller_mask(image: PIL.Image.Image, request: TranscodeSettings) -> tuple[bytes, str]:
    """Its pixels are numbers of classes or distances, so each that stays keeps its value."""
    PIL.ImageOps.exif_transpose(image, in_place=True)
    format, file = "tiff" if image.mode in ("I", "F", "CMYK") else "png", io.BytesIO()
    image.resize(request.fitted(*image.size), PIL.Image.Resampling.NEAREST).save(file, format)
    return file.getvalue(), format


def _check_keeps_meaning(image: PIL.Image.Image, data: bytes, is_lossless: bool, value: StoredMedia) -> None:
    """Refuse what Pillow cannot carry over: an HDR curve, and in a lossless format the bits beyond 8 of a colour."""
    if image_depth.is_hdr(image, data):
        raise MediaError(f"{value} is HDR, and would be stored as an ordinary picture. Leave out --image to keep it")
    if is_lossless and image_depth.loses_bits(image, data):
        raise MediaError(
            f"{value} has more than 8 bits a channel, of which only 8 would stay. Leave out --image to keep them all; "
            "for a photo, --image jpeg or webp accepts 8"
        )


def _resized(
    image: PIL.Image.Image, request: TranscodeSettings, value: StoredMedia
) -> tuple[PIL.Image.Image, bytes | None]:
    """Return one picture upright and at its new size, and its colour profile."""
    size, profile = request.fitted(*image.size), image.info.get("icc_profile")
    image.draft(None, (size[0] * _REDUCING_GAP, size[1] * _REDUCING_GAP))
    orientation = pictures.orientation(image)
    is_turned = image.format != "TIFF" and orientation > 4
    if orientation != 1:
        PIL.ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "CMYK" and profile:
        image, profile = _as_srgb(image, profile), None
    image = _in_storable_mode(image, request.format, value)
    image = image.resize(size[::-1] if is_turned else size, PIL.Image.Resampling.BICUBIC)
    image.info = {}
    return image, profile


def _animation(image: PIL.Image.Image, request: TranscodeSettings, value: StoredMedia) -> bytes:
    """Return all frames as an animated PNG or WebP, with their durations."""
    frames, durations, plays, profile = [], [], image_frames.plays(image), image.info.get("icc_profile")
    for frame in PIL.ImageSequence.Iterator(image):
        frames.append(_resized(frame.copy(), request, value)[0])
        durations.append(round(frame.info.get("duration", 0)))  # a WebP tells it only once the frame is loaded
        if len(frames) * frames[0].width * frames[0].height > limits.IMAGE_PIXELS:
            raise MediaError(
                f"{value} has over {limits.IMAGE_PIXELS:,} pixels in all its frames, which is the limit. "
                "Give a smaller max_side, or the setting first_frame"
            )
    if len({frame.mode for frame in frames}) > 1:
        frames = [frame.convert("RGBA") for frame in frames]
    file = io.BytesIO()
    animated = {"save_all": True, "append_images": frames[1:], "duration": durations, "loop": plays}
    frames[0].save(file, request.format, quality=request.quality, icc_profile=profile, **animated)
    return file.getvalue()


def transcode(value: StoredMedia, request: TranscodeSettings, is_mask: bool) -> tuple[bytes, str] | None:
    """Return the new file's bytes and extension, or None for a file that is already as it was asked for."""
    with pictures.decoding(value):
        data = value.read()
        image = pictures.open_picture(value, io.BytesIO(data))
        own_format = "jpeg" if image.format == "MPO" else str(image.format).lower()  # an MPO is JPEGs in a row
        has_format = is_mask or (own_format == request.format and image.mode != "CMYK")
        drops_frames = request.first_frame and getattr(image, "is_animated", False)
        if has_format and request.fitted(*image.size) == image.size and not drops_frames:
            return None
        _check_keeps_meaning(image, data, is_mask or request.format == "png", value)
        if not request.first_frame and (count := image_frames.picture_count(image)) > 1:
            can_move = image_frames.is_animation(image) and not is_mask
            if can_move and request.format != "jpeg":
                return _animation(image, request, value), _EXTENSIONS[request.format]
            keep = "Give --image webp or png" if can_move else "Leave out --image"
            raise MediaError(
                f"{value} holds {count:,} frames or pages, of which only the first would stay. {keep} to keep all, "
                f"or give --image {request.format},first_frame if the first is enough"
            )
        if is_mask:
            return _smaller_mask(image, request)
        (image, profile), file = _resized(image, request, value), io.BytesIO()
        image.save(file, request.format, quality=request.quality, icc_profile=profile)
    return file.getvalue(), _EXTENSIONS[request.format]
