"""Decodes pictures as people save them, within limits that are checked before any pixel is read."""

import contextlib
import io
import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

MAX_PIXELS = 256_000_000  # phones make up to 200 million
MAX_ASPECT_RATIO = 200  # a processor that scales the short side would make a huge picture
MAX_FRAMES = 4096
MAX_VIDEO_PIXELS = 2**30  # of all frames of a file, since each is decoded to reach the next
SAMPLED_FRAMES = 32
# No model reads more pixels than this, and a processor makes several copies of its input.
_WORKING_PIXELS = 2**25
_LOW_DETAIL = (512, 512)  # as at OpenAI
# Pillow has more decoders, some of which are little tested or start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")

if Image.MAX_IMAGE_PIXELS:  # Pillow's own limit would refuse such a phone's picture
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


def sampled(count: int) -> list[int]:
    """The frames that are used of a video that has `count`: evenly spread, with both ends."""
    if not 0 < count <= MAX_FRAMES:
        raise ValueError(f"a video must have from 1 to {MAX_FRAMES} frames")
    return list(map(int, np.linspace(0, count - 1, min(count, SAMPLED_FRAMES)).round()))


def read_frames(data: bytes, detail: str, is_video: bool) -> Iterator[Image.Image]:
    """The first frame, or those of `sampled`: upright, on white, in RGB. Raises ValueError."""
    formats = [name for name in _FORMATS if name in Image.registered_extensions().values()]
    too_large = ValueError(f"a picture may have {MAX_PIXELS} pixels at most")
    try:
        image = Image.open(io.BytesIO(data), formats=formats)
        pixels = image.width * image.height
        if pixels > MAX_PIXELS:
            raise too_large
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise ValueError(f"one side may be {MAX_ASPECT_RATIO} times the other at most")
        count = _count_frames(image) if is_video else 1
        if count * pixels > MAX_VIDEO_PIXELS:
            raise ValueError(f"a video's frames may have {MAX_VIDEO_PIXELS} pixels in all")
        if (excess := math.ceil(math.sqrt(pixels / _WORKING_PIXELS))) > 1:
            image.draft(None, (image.width // excess, image.height // excess))  # for a JPEG
        size, used = image.size, set(sampled(count))
        for index in range(count):  # one by one, since a GIF decodes the frames that a seek skips
            image.seek(index)
            if image.size != size:  # as a GIF's or a TIFF's may, and only the first was checked
                raise ValueError("its frames differ in size")
            if index in used:
                yield _plain(image, detail)
    except UnidentifiedImageError:
        known = "an animated GIF, WebP or PNG, or frames" if is_video else ", ".join(formats)
        raise ValueError(f"the file is in no format that Baton reads: {known}") from None
    except Image.DecompressionBombError:
        raise too_large from None
    except ValueError:
        raise
    except Exception as error:  # decoders raise many types
        raise ValueError(f"the file is damaged or truncated: {error}") from error


def _count_frames(image: Image.Image) -> int:
    """The number of frames in an image, which is exact up to `MAX_FRAMES`."""
    if image.format == "TIFF":  # counting all of its pages takes quadratic time
        count = sum(1 for _ in islice(ImageSequence.Iterator(image), MAX_FRAMES + 1))
        image.seek(0)
        return count
    return getattr(image, "n_frames", 1)


def _plain(frame: Image.Image, detail: str) -> Image.Image:
    frame.load()
    image = frame
    with contextlib.suppress(Exception):  # a damaged EXIF block hides no pixel
        image = ImageOps.exif_transpose(frame)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, which leaves white
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        on_top, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(on_top, mask=on_top)
    if image.mode != "RGB" or image is frame:
        image = image.convert("RGB")
    if (excess := math.ceil(math.sqrt(image.width * image.height / _WORKING_PIXELS))) > 1:
        image = image.reduce(excess)
    if detail == "low":
        image.thumbnail(_LOW_DETAIL)
    return image
