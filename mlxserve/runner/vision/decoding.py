"""From the bytes that a client sent to an upright RGB image."""

import functools
import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from mlxserve.core.inline_data import UnreadableFile, bytes_of
from mlxserve.core.limits import MAX_PIXELS
from mlxserve.core.pictures import FORMAT_NAMES, Picture, picture_format
from mlxserve.errors import first_line

if TYPE_CHECKING:  # Pillow comes with the extra
    from PIL.Image import Image

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "AVIF", "TIFF", "BMP")
_TRANSPOSES = {
    2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_270",
    7: "TRANSVERSE", 8: "ROTATE_90",
}  # fmt: skip
"""The transposition that makes a picture upright, for each EXIF orientation."""
_MOST_TIFF_FRAMES = 32
_TOO_LARGE = f"it has over {MAX_PIXELS:,} pixels. Scale it down."
_one_at_a_time = threading.Lock()  # a small file can hold hundreds of megabytes of pixels


@contextmanager
def decoded(picture: Picture) -> Iterator["Image"]:
    """Raises the refusal of a picture that is broken, too large, or of another format."""
    from PIL import Image, UnidentifiedImageError

    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # our own limit is lower
    with _one_at_a_time:
        try:
            content = bytes_of(picture.data)
            image = Image.open(io.BytesIO(content), formats=_formats())
            if image.format == "TIFF":
                image.seek(_only_page(content))
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            upright = _on_white(_upright(image))
        except UnreadableFile as reason:
            raise picture.error(f"it {reason}.") from None
        except UnidentifiedImageError:
            raise picture.error(_why_unidentified(content)) from None
        except Image.DecompressionBombError:
            raise picture.error(_TOO_LARGE) from None
        except Exception as error:  # each decoder has errors of its own
            raise picture.error(f"it is damaged ({first_line(error)}).") from None
        del image
        yield upright


@functools.cache
def _formats() -> tuple[str, ...]:
    try:
        from pi_heif import register_heif_opener
    except ImportError:  # mlx-vlm can be installed without the rest of the extra
        return _FORMATS
    register_heif_opener()
    return (*_FORMATS, "HEIF")


def _why_unidentified(content: bytes) -> str:
    kind = picture_format(content)
    if kind == "heic" and "HEIF" not in _formats():
        return "HEIC needs the package pi-heif. Install mlxserve again, with its vision extra."
    return "it is damaged." if kind else f"it is not a {FORMAT_NAMES} picture."


def _only_page(tiff: bytes) -> int:
    """A camera's TIFF also holds a few thumbnails, and marks them in one of two tags."""
    from PIL import ExifTags, Image

    image, pages = Image.open(io.BytesIO(tiff), formats=["TIFF"]), []
    for frame in range(_MOST_TIFF_FRAMES):
        with suppress(Exception):  # past the last frame, or at a mask, which Pillow cannot open
            image.seek(frame)
            tags = image.getexif()
            if not (
                tags.get(ExifTags.Base.NewSubfileType, 0) & 1 or tags.get(ExifTags.Base.SubfileType) == 2
            ):
                pages.append(frame)
    if len(pages) > 1:
        raise UnreadableFile("is a TIFF of several pages. Send them one by one, or as a PDF")
    return pages[0] if pages else 0


def _upright(image: "Image") -> "Image":
    """`ImageOps.exif_transpose` is avoided, since it also rewrites the other tags and fails on odd ones."""
    from PIL import ExifTags, Image

    image.load()
    try:
        method = _TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show such a picture as it is stored
        return image
    return image.transpose(Image.Transpose[method]) if method else image


def _on_white(image: "Image") -> "Image":
    from PIL import Image

    if image.mode.startswith("I"):  # 16 bits of grey, which converting would clip to white
        image = image.convert("I").point(lambda level: level / 257).convert("L")
    if not image.has_transparency_data:
        return image.convert("RGB")
    front, white = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    white.paste(front, mask=front)
    return white
