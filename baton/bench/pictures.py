"""Made-up pictures for a load."""

import base64
import io
import random

from PIL import Image

from baton.client import Message

_BLOB_PIXELS = 16  # smooth, so that its JPEG is about as large as a photograph's


def with_pictures(message: Message, seed: str, count: int, side: int) -> Message:
    """`message` with `count` square pictures before its text. They depend only on `seed`."""
    rng, small, parts = random.Random(seed), side // _BLOB_PIXELS + 2, list[object]()
    for _ in range(count):
        blobs = Image.frombytes("RGB", (small, small), rng.randbytes(3 * small * small))
        blobs.resize((side, side), Image.Resampling.BILINEAR).save(file := io.BytesIO(), "JPEG")
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return message | {"content": [*parts, {"type": "text", "text": message["content"]}]}
