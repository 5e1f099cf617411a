"""Weight sources: where named tensors come from. Only the part that is asked for is read."""

import copy
import hashlib
import math
import pickle
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Set
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.models.loading.config_files import read_config
from baton.models.loading.digest_cache import DigestCache
from baton.models.loading.gguf.names import linked_parts
from baton.models.loading.gguf.tensors import open_gguf
from baton.models.loading.hub import WEIGHT_FILES, shard_names
from baton.models.loading.mistral_tensors import from_consolidated
from baton.proto.errors import SetupError

_HASHING_THREADS = 16
_VALUES_A_THREAD = 2**22  # fewer are hashed before another thread has started


class WeightSource(ABC):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    def read(
        self, name: str, shape: tuple[int, ...], part: range | None = None, dim: int = 0
    ) -> Tensor:
        """The indices `part` along `dim` of a parameter whose whole shape must be `shape`."""
        index = (slice(None),) * dim + (
            slice(None) if part is None else slice(part.start, part.stop),
        )
        tensor = self._open(name, shape)[index]
        if tensor.dtype.itemsize == 1:
            raise SetupError(f"{name} is {tensor.dtype}, and there are no scales for it")
        dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
        # A copy, so that nothing stays mapped to a file that may be replaced.
        own: Tensor = tensor.to(self.device, dtype, copy=True).contiguous()
        return own

    def stored(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """A whole tensor in its own type, and of any shape if none is given."""
        raise KeyError(name)

    def largest(self, name: str) -> float:
        return float(self.stored(name).max())

    def shape(self, name: str) -> tuple[int, ...] | None:
        """The shape of the tensor `name`, or None if no such tensor is stored."""
        return None

    def lacks(self, module: str) -> bool:
        """True if no tensor of `module` is stored. Random weights lack nothing."""
        return False

    def renamed(self, rename: Callable[[str], str]) -> "WeightSource":
        """A view of these weights, with each stored tensor under `rename(name)`."""
        return self

    def as_type(self, dtype: torch.dtype) -> "WeightSource":
        """A view of these weights that reads them as `dtype`."""
        other = copy.copy(self)
        other.dtype = dtype
        return other

    def names(self) -> Set[str]:
        return frozenset()

    def replacing(self, names: Set[str]) -> "WeightSource":
        """A view of these weights as an update to a checkpoint whose tensors were `names`."""
        return self

    def has_buffer(self, name: str) -> bool:
        """True if this optional buffer is stored. Raises SetupError if an update drops it."""
        return self.has(name)

    def is_unchanged(self) -> bool:
        """False if someone may have written to the tensors since they were opened."""
        return True

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def digest(self) -> str:
        """An identity that tells these weights from others of the same shape."""

    @abstractmethod
    def _open(self, name: str, shape: tuple[int, ...]) -> Any:
        """The parameter `name`, as an object that gives a tensor when sliced."""


class RandomWeights(WeightSource):
    """Random weights, seeded by name, so that every worker and rank has the same model."""

    def has(self, name: str) -> bool:
        return False

    def digest(self) -> str:
        return "random on cuda" if self.device.type == "cuda" else "random 16 bits on cpu"

    def _open(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = torch.empty(shape, device=self.device, dtype=self.dtype)
        if len(shape) == 1:
            return tensor.fill_(name.endswith(("weight", "scale", "scalar")))
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        tensor.normal_(std=0.02, generator=generator)
        if tensor.is_cpu and self.dtype == torch.float32:  # to take the memory that real ones do
            tensor.view(torch.int32).bitwise_and_(~0xFFFF)
        return tensor


class NamedTensors(WeightSource):
    """Tensors by name, each as its shape and an object that gives a tensor when sliced."""

    def __init__(
        self,
        tensors: dict[str, tuple[tuple[int, ...], Any]],
        place: str,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`place` says in errors where the tensors are."""
        super().__init__(device, dtype)
        self._tensors, self._place = tensors, place
        self._dropped: Set[str] = frozenset()  # names that only the replaced weights had

    def has(self, name: str) -> bool:
        return name in self._tensors

    def stored(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        tensor: Tensor = self._open(name, shape)[...].to(self.device, copy=True)
        return tensor

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._tensors[name][0] if name in self._tensors else None

    def lacks(self, module: str) -> bool:
        return not any(name.startswith(f"{module}.") for name in self._tensors)

    def renamed(self, rename: Callable[[str], str]) -> WeightSource:
        other = copy.copy(self)
        other._tensors = {rename(name): tensor for name, tensor in self._tensors.items()}
        other._dropped = set(map(rename, self._dropped))
        return other

    def names(self) -> Set[str]:
        return frozenset(self._tensors)

    def replacing(self, names: Set[str]) -> WeightSource:
        other = copy.copy(self)
        other._dropped = names - self.names()
        return other

    def has_buffer(self, name: str) -> bool:
        if name in self._dropped:
            self._open(name, None)
        return self.has(name)

    def digest(self) -> str:
        """Covers each tensor's name, type, shape and every byte, however files divide them."""

        def hash_one(name: str) -> bytes:
            tensor = self._open(name, None)[...].detach().cpu()
            digest = hashlib.sha256(f"{name} {tensor.dtype} {list(tensor.shape)} ".encode())
            if tensor.numel():
                digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy())
            return digest.digest()

        values = sum(math.prod(shape) for shape, _ in self._tensors.values())
        # hashlib releases the GIL. The pages that this reads stay cached for the load that follows.
        with ThreadPoolExecutor(min(1 + values // _VALUES_A_THREAD, _HASHING_THREADS)) as pool:
            return hashlib.sha256(b"".join(pool.map(hash_one, sorted(self._tensors)))).hexdigest()

    def _open(self, name: str, shape: tuple[int, ...] | None) -> Any:
        if name not in self._tensors:
            raise SetupError(f"the weights in {self._place} lack {name}")
        stored, tensor = self._tensors[name]
        if shape is not None and stored != shape:
            raise SetupError(f"{name} in {self._place} is {list(stored)}, not {list(shape)}")
        return tensor


class CheckpointWeights(NamedTensors):
    """The safetensors, PyTorch or GGUF files of a checkpoint."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        try:
            files, is_safetensors = _weight_files(folder)
            self._digest_cache = DigestCache(files)
            tensors = _open_tensors(files, is_safetensors)
        except (OSError, SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise SetupError(f"cannot read the weights in {folder}: {error}") from error
        if "tok_embeddings.weight" in tensors:  # Mistral's own layout
            tensors = from_consolidated(tensors, read_config(folder))
        super().__init__(tensors, str(folder), device, dtype)

    def digest(self) -> str:
        return self._digest_cache.get(super().digest)

    def is_unchanged(self) -> bool:
        return self._digest_cache.is_current()


class StackedExpert(WeightSource):
    """One expert of the tensor `stacked`, as if that were a module with the expert's `weight`.

    Its `weight_scale` is then the expert's part of STACKED_scale, and so on.
    """

    def __init__(self, whole: WeightSource, stacked: str, number: int, count: int) -> None:
        super().__init__(whole.device, whole.dtype)
        self._whole, self._stacked, self._number, self._count = whole, stacked, number, count

    def has(self, name: str) -> bool:
        return self._whole.has(self._stored_name(name))

    def stored(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if shape:
            return self._open(name, shape).to(self.device, copy=True)
        every = self._whole.stored(name := self._stored_name(name))
        if every.shape[:1] != (self._count,):
            raise SetupError(f"{name} is {list(every.shape)}, and there are {self._count} experts")
        return every[self._number]

    def digest(self) -> str:
        return self._whole.digest()

    def _open(self, name: str, shape: tuple[int, ...]) -> Tensor:
        every = self._whole._open(self._stored_name(name), (self._count, *shape))
        tensor: Tensor = every[self._number : self._number + 1][0]
        return tensor

    def _stored_name(self, name: str) -> str:
        return name.replace(f"{self._stacked}.weight", self._stacked)


def _weight_files(folder: Path) -> tuple[list[Path], bool]:
    """The files that hold the tensors, and whether they are safetensors."""
    found = next((name for name in WEIGHT_FILES if (folder / name).exists()), None)
    if found is None:
        if parts := linked_parts(folder):
            return parts, False
        raise SetupError(f"{folder} has no model.safetensors; --load-format dummy needs none")
    return [folder / name for name in shard_names(folder / found)], "safetensors" in found


def _open_tensors(
    files: list[Path], is_safetensors: bool
) -> dict[str, tuple[tuple[int, ...], Any]]:
    if files and files[0].suffix == ".gguf":
        return open_gguf(files)
    tensors: dict[str, tuple[tuple[int, ...], Any]] = {}
    for path in files:
        if is_safetensors:
            file: Any = safe_open(path, "pt")
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            tensors |= {name: (tuple(each.get_shape()), each) for name, each in slices.items()}
        else:
            mappable = zipfile.is_zipfile(path)  # torch's older format is not
            loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
            tensors |= {name: (tuple(each.shape), each) for name, each in loaded.items()}
    return tensors
