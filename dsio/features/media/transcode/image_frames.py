"""Picture files that hold more than one picture: animations, and stacks of pages."""

import PIL.Image
import PIL.ImageSequence

_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF", "FLI")
_NEW_SUBFILE_TYPE, _IS_THUMBNAIL_OR_MASK = 254, 0b101  # a TIFF tag, and its flags for what is no page


def is_animation(image: PIL.Image.Image) -> bool:
    """Tell whether the file's pictures are shown one after another, each for some time."""
    return image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False)


def picture_count(image: PIL.Image.Image) -> int:
    """Count the frames or pages of a file. Previews, gain maps and layers belong to a picture, and do not count."""
    if image.format == "PSD" or not getattr(image, "is_animated", False):
        return 1
    first_size, pages = image.size, PIL.ImageSequence.Iterator(image)
    if image.format == "MPO":  # a stereo pair has one size, and a camera's previews are smaller
        count = sum(page.size == first_size for page in pages)
    elif image.format == "TIFF":
        types = [getattr(page, "tag_v2", {}).get(_NEW_SUBFILE_TYPE, 0) for page in pages]
        count = 1 + sum(not flags & _IS_THUMBNAIL_OR_MASK for flags in types[1:])
    else:
        return int(getattr(image, "n_frames", 1))
    image.seek(0)
    return count


def plays(image: PIL.Image.Image) -> int:
    """Return how often an animation is played, where 0 is for ever. A GIF counts only the repeats."""
    if image.format != "GIF":
        return int(image.info.get("loop", 0))
    repeats = image.info.get("loop")
    return 1 if repeats is None else repeats and min(repeats + 1, 2**16 - 1)
