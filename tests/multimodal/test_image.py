"""Pictures as people have them, and files that are broken or too large."""

import base64
import struct
import textwrap
import zlib
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from PIL import ImageFile as pillow_files
from support.image_files import data_url, noise, saved

from stoker.multimodal.image import MAX_IMAGE_BYTES, ImageFile
from stoker.multimodal.placement import ImageSupport
from stoker.multimodal.processors import QwenProcessor
from stoker.protocol.errors import RequestError

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def plain(mode, colour):
    return Image.new(mode, (16, 8), colour)


def paletted():
    picture = plain("P", 1)
    picture.putpalette([*BLUE, *RED])
    return picture


def claiming(width, height):
    """A PNG whose header has that size, and whose pixels are missing."""
    data = saved(plain("L", 0))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


LATER = {"save_all": True, "append_images": [plain("RGB", BLUE)]}
COLOURS = {
    "progressive": (saved(plain("RGB", RED), "JPEG", progressive=True), RED),
    "a phone's MPO": (saved(plain("RGB", RED), "MPO", **LATER), RED),
    "CMYK": (saved(plain("CMYK", (0, 255, 255, 0)), "JPEG"), RED),
    "animated GIF": (saved(plain("RGB", RED), "GIF", **LATER), RED),
    "animated PNG": (saved(plain("RGB", RED), "PNG", **LATER), RED),
    "animated WebP": (saved(plain("RGB", RED), "WEBP", lossless=True, **LATER), RED),
    "half transparent": (saved(plain("RGBA", (255, 0, 0, 128))), (255, 127, 127)),
    "transparent WebP": (saved(plain("RGBA", (0, 0, 0, 0)), "WEBP"), WHITE),
    "grey with alpha": (saved(plain("LA", (0, 51))), (204, 204, 204)),
    "palette": (saved(paletted()), RED),
    "palette with alpha": (saved(paletted(), transparency=b"\xff\x80"), (255, 127, 127)),
    "transparent GIF": (saved(paletted(), "GIF", transparency=1, optimize=False), WHITE),
    "a transparent colour": (saved(plain("RGB", RED), transparency=RED), WHITE),
    "grey": (saved(plain("L", 77)), (77, 77, 77)),
    "one bit": (saved(plain("1", 1)), WHITE),
    "16 bits": (saved(plain("I;16", 77 * 257)), (77, 77, 77)),
    "16 bits, transparent": (saved(plain("I;16", 999), transparency=999), WHITE),
    "damaged EXIF": (saved(plain("RGB", RED), exif=b"Exif\0\0nonsense"), RED),
}


@pytest.mark.parametrize("name", COLOURS)
def test_any_kind_of_pixel_becomes_what_a_viewer_shows(name):
    data, colour = COLOURS[name]
    picture = ImageFile(data).decode()
    assert (picture.mode, picture.size) == ("RGB", (16, 8))
    rounding = data.startswith(b"\xff\xd8")  # JPEG's change of colour space
    assert np.abs(np.asarray(picture, int) - colour).max() <= rounding


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a_picture_is_turned_upright_and_measured_without_decoding(kind, monkeypatch):
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = saved(noise(0), kind, exif=exif)
        expected = ImageOps.exif_transpose(Image.open(BytesIO(data)))
        with monkeypatch.context() as patch:
            patch.setattr(pillow_files.ImageFile, "load", lambda _: pytest.fail("decoded"))
            image = ImageFile(data)
        assert image.size == expected.size
        assert image.decode().tobytes() == expected.tobytes()
        from_pillow = ImageFile.from_picture(Image.open(BytesIO(data)))
        assert from_pillow.decode().tobytes() == expected.tobytes()


def test_any_spelling_of_a_data_url():
    data = saved(noise(1), "JPEG").ljust(3001, b"\0")
    text = base64.b64encode(data).decode()
    assert {"+", "/", "="} <= set(text)
    for url in (
        f"data:image/gif;base64,{text}",
        f"DATA:;BASE64,{text.rstrip('=')}",
        f"data:application/octet-stream;name=a.jpg;base64, {text}\n",
        "data:image/jpeg;base64," + "\r\n".join(textwrap.wrap(text, 76)),
        f"data:image/jpeg;base64,{base64.urlsafe_b64encode(data).decode()}",
    ):
        assert ImageFile.from_data_url(url).data == data


REFUSED = {
    "of the form data:": "data:image/png,%89PNG",
    "not valid base64": "data:image/png;base64,b'iVBOR'",
    "is not valid base64": "data:image/png;base64,é",
    "not a PNG, JPEG, WebP or GIF": data_url(saved(noise(0), "TIFF")),
    "is not a PNG": "data:image/png;base64,",
    f"the limit is {MAX_IMAGE_BYTES}": "data:;base64," + "A" * (2**24 + 4),
    "8193x8192 pixels": data_url(claiming(8193, 8192)),
    "more than the limit of .* pixels": data_url(claiming(2**20, 2**20)),
    "400 scans": data_url(saved(noise(0), "JPEG") + b"\xff\xda" * 400),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_is_refused_before_decoding(words):
    with pytest.raises(RequestError, match=f"^image 3 .*{words}"):
        ImageFile.from_data_url(REFUSED[words], "image 3")


def test_the_limits_of_a_prompt():
    sizes = {"token_side": 32, "min_pixels": 2**10, "max_pixels": 2**12}
    support = ImageSupport(QwenProcessor(token="<i>", resample=3, **sizes), 5)
    large = data_url(claiming(8192, 8192))
    assert len(support.read([large] * 4)) == 4
    for sources, words in [
        ([large] * 5, "together have more than the limit"),
        ([large] * 6, "6 images; the limit is 5"),
        ([large, "file:///a.png"], "image 2 .* --allowed-media-domains"),
        ([5], "must be a string"),
    ]:
        with pytest.raises(RequestError, match=words):
            support.read(sources)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_that_is_cut_off_is_refused_every_time(kind):
    data = saved(noise(2, 64, 64), kind)
    for _ in range(2):
        with pytest.raises(RequestError, match=r"^the image "):
            ImageFile(data[: len(data) * 3 // 4]).check()


def test_a_sound_file_is_proved_once(monkeypatch):
    ImageFile(data := saved(noise(3))).check()
    monkeypatch.setattr(pillow_files.ImageFile, "load", lambda _: 1 / 0)
    ImageFile(data).check()
    with pytest.raises(RequestError, match="division"):
        ImageFile(data).check("another salt")


FILES = [saved(noise(4, 9, 5), kind) for kind in FORMATS]


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(FILES), st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255))))
@settings(max_examples=150)
def test_a_damaged_file_is_refused_or_has_the_size_that_it_claimed(data, changes):
    damaged = bytearray(data)
    for at, value in changes:
        damaged[at % len(data)] = value
    try:
        image = ImageFile(bytes(damaged))
        image.check()
    except RequestError:
        return
    assert image.decode().size == image.size


def png_with(kind, data, count):
    chunk = struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
    file = saved(plain("RGB", RED))
    return file[:33] + chunk * count + file[33:]


@pytest.mark.parametrize("kind", [b"iCCP", b"zTXt"])
def test_a_png_s_metadata_is_not_unpacked(kind):
    """Pillow refuses any that unpacks to more than a megabyte."""
    data = png_with(kind, b"name\0\0" + zlib.compress(b" " * 2**21), 3)
    assert ImageFile(data).decode().getpixel((0, 0)) == RED


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (png_with(b"abCd", b"", 40_000), "32768 chunks"),
        (png_with(b"tRNS", bytes(6), 2000), "4096 pieces"),
        (b"\xff\xd8" + b"\xff" * 10_000 + saved(plain("RGB", RED), "JPEG")[2:], "4096 pieces"),
        (claiming(1, 40_000), "32768 a side"),
    ],
    ids=["chunks", "png header", "jpeg padding", "thin"],
)
def test_what_would_take_long_for_its_size_is_refused(data, cause):
    with pytest.raises(RequestError, match=cause):
        ImageFile(data)
