"""Maps file extensions to kinds of media."""

from dsio.schema.types import Audio, File, Image, Video
from dsio.storage import urls

_EXTENSIONS: dict[type[File], str] = {
    Image: "jpg jpeg jpe jfif png apng gif bmp dib tif tiff webp avif heic heif hif jxl "
    "jp2 j2k jpx ppm pgm pbm pnm pfm tga ico pcx qoi",
    Audio: "wav wave flac mp3 ogg oga opus m4a aac aif aiff aifc au caf w64 rf64 wma amr sph "
    "mka weba m4b mp2 ac3 eac3 spx wv",
    Video: "mp4 m4v mov mkv webm avi mpg mpeg wmv flv ogv 3gp 3g2 m2ts mts ts vob mxf",
}
KINDS: dict[str, File] = {extension: kind() for kind, names in _EXTENSIONS.items() for extension in names.split()}


def kind_of(name: str) -> File | None:
    return KINDS.get(urls.extension(name))


def column_name(kind: File) -> str:
    return type(kind).__name__.lower()
