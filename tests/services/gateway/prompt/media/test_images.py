"""Pictures as people save them, and files that are refused before they are decoded."""

import struct
import zlib

import numpy as np
import pytest
from PIL import GifImagePlugin, Image, TiffImagePlugin

from baton.services.gateway.prompt.media import images
from baton.services.gateway.prompt.media.images import read_frames
from tests.models.towers.support import file_of, picture

RED, WHITE, GREY = (255, 0, 0), (255, 255, 255), (128, 128, 128)


def read(data, detail="auto"):
    (image,) = read_frames(data, detail, is_video=False)
    assert image.mode == "RGB"
    return image


def animation(colours, kind="GIF"):
    first, *others = (Image.new("RGB", (20, 20), colour) for colour in colours)
    return file_of(first, kind, save_all=True, append_images=others)


def claiming(width, height):
    """A small PNG whose header gives another size."""
    data = file_of(picture(0))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def test_a_phones_jpeg_is_upright():
    upright = Image.new("RGB", (32, 64), "white")
    upright.paste(RED, (0, 0, 32, 32))
    exif = Image.Exif()
    exif[0x0112] = 6
    image = read(file_of(upright.rotate(90, expand=True), "JPEG", exif=exif, quality=95))
    assert image.size == (32, 64)
    np.testing.assert_allclose([image.getpixel((16, y)) for y in (8, 56)], [RED, WHITE], atol=4)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (file_of(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), WHITE),
        (file_of(Image.new("RGBA", (8, 8), (0, 0, 0, 127))), GREY),
        (file_of(Image.new("LA", (8, 8), (0, 0))), WHITE),
        (file_of(Image.new("P", (8, 8), 0), transparency=0), WHITE),
        (file_of(Image.new("RGB", (8, 8), RED).quantize()), RED),
        (file_of(Image.new("L", (8, 8), 128)), GREY),
        (file_of(Image.new("1", (8, 8), 1), "TIFF"), WHITE),
        (file_of(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), RED),
        (file_of(Image.new("I;16", (8, 8), 0x8000)), GREY),
        (file_of(Image.new("RGB", (8, 8), RED), "WEBP", lossless=True), RED),
        (animation([RED, WHITE]), RED),
    ],
    ids=lambda each: each if isinstance(each, tuple) else "",
)
def test_any_mode_becomes_rgb_on_white(data, colour):
    np.testing.assert_allclose(read(data).getpixel((4, 4)), colour, atol=2)


def test_a_huge_picture_and_low_detail_shrink(monkeypatch):
    assert read(file_of(picture(0, 1024, 256)), "low").size == (512, 128)
    monkeypatch.setattr(images, "_WORKING_PIXELS", 64 * 64)
    assert {read(file_of(picture(0, 256, 256), kind)).size for kind in ("PNG", "JPEG")} == {
        (64, 64)
    }


def test_a_video_gives_evenly_spread_frames():
    frames = read_frames(animation([(level, 0, 0) for level in range(63)], "PNG"), "auto", True)
    assert [frame.getpixel((0, 0))[0] for frame in frames] == list(range(0, 63, 2))


def test_a_frame_that_outgrows_the_checked_size_is_never_decoded(monkeypatch):
    data = animation([RED, WHITE, GREY])
    whole = b"," + struct.pack("<4H", 0, 0, 20, 20)  # a frame's corner and size
    second = data.index(whole, data.index(whole) + 1)
    data = data[: second + 1] + struct.pack("<2H", 500, 500) + data[second + 5 :]
    sizes, load = set(), GifImagePlugin.GifImageFile.load
    monkeypatch.setattr(GifImagePlugin.GifImageFile, "load", lambda i: sizes.add(i.size) or load(i))
    monkeypatch.setattr(images, "SAMPLED_FRAMES", 2)
    with pytest.raises(ValueError, match="differ in size"):
        list(read_frames(data, "auto", True))
    assert sizes == {(20, 20)}


def test_a_tiffs_pages_are_counted_only_up_to_the_limit(monkeypatch):
    few, many = (animation([(level, 0, 0) for level in range(n)], "TIFF") for n in (3, 30))
    monkeypatch.setattr(images, "MAX_FRAMES", 3)
    assert [frame.getpixel((0, 0))[0] for frame in read_frames(few, "auto", True)] == [0, 1, 2]
    pages, seek = [], TiffImagePlugin.TiffImageFile._seek
    monkeypatch.setattr(
        TiffImagePlugin.TiffImageFile, "_seek", lambda i, page: pages.append(page) or seek(i, page)
    )
    with pytest.raises(ValueError, match="to 3 frames"):
        list(read_frames(many, "auto", True))
    assert max(pages) == 3


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (file_of(picture(0))[:2000], "truncated"),
        (file_of(picture(0), "JPEG")[:900], "truncated"),
        (claiming(20_000, 20_000), "256000000 pixels"),
        (claiming(2**30, 2**30), "256000000 pixels"),
        (claiming(1, 60_000), "200 times"),
        (b"", "no format"),
        (file_of(picture(0), "EPS"), "no format"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
@pytest.mark.filterwarnings("ignore:Image size")
def test_a_bad_file_is_refused_by_its_cause(data, words):
    with pytest.raises(ValueError, match=words):
        read(data)
