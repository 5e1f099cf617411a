"""Reads the arrays of a client that has run the tower itself. Nothing is ever unpickled."""

import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.lib import format as npy
from numpy.typing import NDArray

from baton.services.gateway.prompt.media.fetch import decode_base64

ROWS = "image_embeds"  # vLLM's name
_LARGEST = float(np.finfo(np.float16).max)


def read_embeddings(files: Mapping[str, str]) -> tuple[NDArray[np.float32], dict[str, Any]]:
    """The `[rows, width]` embeddings, and the other arrays by name. Raises ValueError."""
    arrays = {name: _read_array(decode_base64(text)) for name, text in files.items()}
    rows = arrays.pop(ROWS, None)
    if rows is None or rows.dtype.kind != "f" or rows.ndim < 2 or not rows.size:
        raise ValueError(f"{ROWS} must be an array of floats, with a row for each token")
    if not (np.abs(rows) <= _LARGEST).all():
        raise ValueError(f"its values must be finite, and within ±{_LARGEST:g}")
    if any(each.dtype.kind not in "iu" for each in arrays.values()):
        raise ValueError(f"the arrays beside {ROWS} must be of integers")
    return rows.reshape(-1, rows.shape[-1]).astype(np.float32), arrays


def _read_array(data: bytes) -> NDArray[Any]:
    try:
        if not data.startswith(npy.MAGIC_PREFIX):
            (array,) = safetensors.numpy.load(data).values()
            return array
        # `np.load` would allocate whatever size the header claims.
        file = io.BytesIO(data)
        if npy.read_magic(file) != (1, 0):
            raise ValueError("its version is not 1.0")
        shape, is_fortran, dtype = npy.read_array_header_1_0(file)
        values = np.frombuffer(data, dtype, math.prod(shape), file.tell())
        return values.reshape(shape, order="F" if is_fortran else "C")
    except Exception as error:  # each reader has its own types
        raise ValueError(
            "it must be a .npy or safetensors file with one array, in a type that NumPy has. "
            "Files of torch.save are refused, because they are pickles"
        ) from error
