"""A card and its IPC, made of files, so that all but the driver's calls runs on a CPU.

`python -m tests.services.holder.stand_in MODULE ...` runs MODULE with them, and its children too.
"""

import ctypes
import os
import runpy
import sys
from pathlib import Path

FOLDER_VARIABLE = "STAND_IN_CARD"
REFUSAL_VARIABLE = "STAND_IN_REFUSES"  # "export" or "open"
COMMAND = (sys.executable, "-m", "tests.services.holder.stand_in")
_OFFSET = 512


def _obey(call):
    from baton.kv_transfer.cuda_driver import DriverError

    if os.environ.get(REFUSAL_VARIABLE) == call:
        raise DriverError(f"the card will not {call}")


def export(tensor):
    _obey("export")
    path = Path(os.environ[FOLDER_VARIABLE], f"memory-{os.getpid()}-{tensor.data_ptr()}")
    storage = tensor.untyped_storage()
    path.write_bytes(bytes(_OFFSET) + ctypes.string_at(storage.data_ptr(), storage.nbytes()))
    return bytes(path), _OFFSET + tensor.storage_offset() * tensor.itemsize


class Mapping:
    def __init__(self, handle):
        from baton.kernels.state.cache import map_file

        _obey("open")
        with open(handle, "r+b") as file:
            self._bytes = map_file(file)

    def tensor(self, offset, shape, dtype):
        import torch

        size = torch.Size(shape).numel() * dtype.itemsize
        return self._bytes.narrow(0, offset, size).view(dtype).view(shape)


def replace_driver(patch=setattr):
    from baton.kernels import backend
    from baton.services.common.shared_weights import stores

    patch(backend, "cpu_kernels", backend.torch_kernels)  # a holder has no form for a CPU's panels
    patch(stores, "export", export)
    patch(stores, "Mapping", Mapping)


if __name__ == "__main__":
    del sys.argv[0]
    if sys.argv[1] == "up":
        from baton.services.launcher import main

        main.card_bytes = lambda: [80 * 10**9]
        main.python_module = lambda name: [*COMMAND, name]
    elif sys.argv[1] != "gateway":
        replace_driver()
    runpy.run_module(sys.argv[0], run_name="__main__")
