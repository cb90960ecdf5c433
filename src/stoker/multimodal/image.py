"""An image file from a client. Its header is read at once, and its pixels only when needed."""

import binascii
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from io import BytesIO
from typing import TYPE_CHECKING, Self

from stoker.multimodal.headers import HeaderReader, without_metadata
from stoker.multimodal.processors import Size
from stoker.protocol.errors import RequestError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_BYTES = 12 * 2**20  # in base64, that fills a request's body
MAX_IMAGE_PIXELS = 2**26
MAX_IMAGE_SIDE = 2**15  # resizing takes memory for each row and column, however thin the picture

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # JPEG's reader also takes MPO
# Each scan of a JPEG is a pass over all pixels, however few bytes it has. Encoders write about ten,
# and other data in the file spells a scan's marker once in 64 KiB by chance.
_SCAN_MARKER, _MAX_SCANS = b"\xff\xda", 400
_MAX_MEDIA_TYPE_LENGTH = 256
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_ORIENTATION_TAG = 0x0112
# By EXIF's orientation, the member of Pillow's Transpose that undoes it.
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM"}
_QUARTER_TURNS = {5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}

_MAX_REMEMBERED = 4096
# The digests and salts of files that were decoded, the least recently used first.
_sound: dict[tuple[bytes, str | None], None] = {}
_sound_lock = threading.Lock()
# A file of a few kilobytes can decode to 256 MiB, and requests are checked on many threads.
_check_slots = threading.BoundedSemaphore(4)


class ImageFile:
    """Raises RequestError, which calls the image `name`, for one that is broken or too large."""

    def __init__(self, data: bytes, name: str = "the image") -> None:
        self.data = data
        self.name = name
        with self._opened() as picture:
            width, height = picture.size
            is_jpeg = picture.format in ("JPEG", "MPO")
            self._orientation = _orientation(picture)
        _check_pixels(width, height, name)
        if is_jpeg and data.count(_SCAN_MARKER) > _MAX_SCANS:
            raise _refusal(name, f"is a JPEG with more than the limit of {_MAX_SCANS} scans")
        is_sideways = self._orientation in _QUARTER_TURNS
        self.size = Size(height, width) if is_sideways else Size(width, height)  # when upright
        self.digest = sha256(data).digest()

    @classmethod
    def from_data_url(cls, url: str, name: str = "the image") -> Self:
        """The media type is often wrong, so only the bytes say what the format is."""
        comma = url.find(",", 0, _MAX_MEDIA_TYPE_LENGTH)
        if comma < 0 or not url[:comma].rstrip().lower().endswith("base64"):
            raise _refusal(name, "must have a URL of the form data:image/png;base64,...")
        try:
            text = url[comma + 1 :].encode("ascii").translate(_FROM_URL_SAFE, b" \t\r\n")
            text = text.rstrip(b"=")
            if (size := len(text) * 3 // 4) > MAX_IMAGE_BYTES:
                raise _refusal(name, f"has {size} bytes; the limit is {MAX_IMAGE_BYTES}")
            data = binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
        except (binascii.Error, UnicodeEncodeError):
            raise _refusal(name, "is not valid base64") from None
        return cls(data, name)

    @classmethod
    def from_picture(cls, picture: "Image", name: str = "the image") -> Self:
        """For a caller in this process, who has the pixels already."""
        _check_pixels(*picture.size, name)
        file = BytesIO()
        with _errors_naming(name):
            picture.load()
            upright = _upright(_in_rgb(picture), _orientation(picture))
            upright.save(file, "PNG", compress_level=0, icc_profile=None)
        return cls(file.getvalue(), name)

    def __repr__(self) -> str:
        return f"ImageFile({self.size.width}x{self.size.height}, {self.digest.hex()[:12]})"

    def decode(self) -> "Image":
        """The first frame: upright, in RGB, and on white where it is transparent."""
        with self._opened() as picture:
            picture.load()
            return _upright(_in_rgb(picture), self._orientation)

    def check(self, cache_salt: str | None = None) -> None:
        """Raises what `decode` would. A file that passed lately is not decoded again.

        With another salt it is, or the time taken would tell what other clients have sent.
        """
        if (key := (self.digest, cache_salt)) not in _sound:
            with _check_slots, self._opened() as picture:
                picture.load()
        with _sound_lock:
            _sound.pop(key, None)
            _sound[key] = None
            if len(_sound) > _MAX_REMEMBERED:
                del _sound[next(iter(_sound))]

    @contextmanager
    def _opened(self) -> Iterator["Image"]:
        from PIL import Image

        with _errors_naming(self.name):
            file = HeaderReader(without_metadata(self.data))
            picture = Image.open(file, formats=_FORMATS)
            file.is_read = True
            yield picture


@contextmanager
def _errors_naming(name: str) -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except UnidentifiedImageError:
        raise _refusal(name, "is not a PNG, JPEG, WebP or GIF file that can be read") from None
    except Image.DecompressionBombError:
        raise _refusal(name, f"has more than the limit of {MAX_IMAGE_PIXELS} pixels") from None
    except Exception as error:  # Pillow's readers fail in many ways
        raise _refusal(name, f"cannot be decoded: {first_line(error)}") from None


def _refusal(name: str, fault: str) -> RequestError:
    return RequestError(f"{name} {fault}", "messages")


def _check_pixels(width: int, height: int, name: str) -> None:
    if not 0 < width * height <= MAX_IMAGE_PIXELS:
        raise _refusal(name, f"has {width}x{height} pixels; the limit is {MAX_IMAGE_PIXELS} in all")
    if max(width, height) > MAX_IMAGE_SIDE:
        raise _refusal(name, f"has {width}x{height} pixels; the limit is {MAX_IMAGE_SIDE} a side")


def _orientation(picture: "Image") -> int:
    """Viewers show a picture whose EXIF is damaged as it is stored."""
    from PIL import Image

    with suppress(Exception):
        # PNG's own method would decode the pixels, to look for EXIF behind them.
        return int(Image.Image.getexif(picture).get(_ORIENTATION_TAG, 1))
    return 1


def _upright(picture: "Image", orientation: int) -> "Image":
    from PIL import Image

    turn = (_TURNS | _QUARTER_TURNS).get(orientation)
    return picture.transpose(Image.Transpose[turn]) if turn else picture


def _in_rgb(picture: "Image") -> "Image":
    from PIL import Image

    if picture.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to 255
        import numpy as np

        values = np.asarray(picture)
        grey = (values.clip(0, 2**16 - 1) >> 8).astype(np.uint8)
        if (transparent := picture.info.get("transparency")) is not None:
            grey[values == transparent] = 255
        picture = Image.fromarray(grey)
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    white = Image.new("RGBA", picture.size, "white")
    return Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")
