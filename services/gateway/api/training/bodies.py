"""The bodies of vLLM's weight-transfer routes, and the operations that they ask for."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from baton.proto import weights as ops
from baton.services.gateway.api.training.ipc_handles import read_handles
from baton.services.gateway.errors import bad_field

_ALIGNED_SINCE = (0, 35)  # of vLLM

Rank = Annotated[int, Meta(ge=0, lt=2**20)]


class FromDisk(Struct):
    model_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    abort_all_requests: bool = False


class InitInfo(Struct):
    """With no `master_address`, tensors will come by CUDA IPC, which needs no preparation."""

    master_address: Annotated[str, Meta(max_length=255)] | None = None
    master_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    rank_offset: Rank = 1
    world_size: Rank = 0
    backend: Literal["nccl", "gloo"] | None = None
    packed: bool = False
    packed_buffer_size_bytes: Annotated[int, Meta(ge=2**10, lt=2**40)] = 2**30
    nccl_unique_id_b64: str | None = None

    def operation(self, vllm_version: str | None) -> ops.Join | None:
        if self.nccl_unique_id_b64:
            raise bad_field("nccl_unique_id_b64", "is not supported: send master_address")
        if self.master_address is None and self.master_port is None:
            if self.packed:
                raise bad_field("packed", "is not supported with CUDA IPC")
            return None
        if not (self.master_address and self.master_port and self.rank_offset):
            raise bad_field("init_info", "needs master_address, master_port and a rank_offset")
        packing: ops.Packing = "unknown" if self.packed else "none"
        if self.packed and vllm_version:
            numbers = tuple(map(int, vllm_version.split(".")))
            packing = "aligned" if numbers >= _ALIGNED_SINCE else "whole"
        place = self.master_address, self.master_port, self.rank_offset, self.world_size
        return ops.Join(*place, self.backend, packing, self.packed_buffer_size_bytes)


class Init(Struct):
    init_info: InitInfo


class UpdateInfo(Struct):
    names: list[str] = []
    dtype_names: list[str] = []
    shapes: list[tuple[ops.Size, ...]] = []
    src: Rank = 0
    packed: bool | None = None
    ipc_handles_pickled: str | None = None
    ipc_handles: Any = None

    def operation(self) -> ops.Receive | ops.Map:
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise bad_field("update_info", "names, dtype_names and shapes differ in length")
        if self.ipc_handles is not None:
            raise bad_field("ipc_handles", "is not supported: send ipc_handles_pickled")
        dtypes = (name.removeprefix("torch.") for name in self.dtype_names)
        tensors = tuple(map(ops.TensorInfo, self.names, dtypes, self.shapes))
        if self.ipc_handles_pickled is None:
            return ops.Receive(tensors, self.src, self.packed)
        try:
            return ops.Map(tensors, read_handles(self.ipc_handles_pickled, tensors))
        except ValueError as error:
            raise bad_field("ipc_handles_pickled", str(error)) from error


class Transfer(Struct):
    update_info: UpdateInfo


class RpcArguments(Struct):
    update_info: UpdateInfo | None = None


class Rpc(Struct):
    """SkyRL calls methods that it adds to vLLM's workers. These have the meaning of a route."""

    method: Literal[
        "skyrl_start_weight_update", "update_weights_nccl", "skyrl_finish_weight_update"
    ]
    kwargs: RpcArguments | None = None
