"""What the models on one device share: a target and its draft have the same rows and blocks."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from baton.engine.graphs import Graphs
from baton.engine.row_table import RowTable
from baton.kernels.attention_plan import Tiling
from baton.kernels.backend import Kernels
from baton.kernels.cache import Cache, Group, slots_of, upload
from baton.models.lora.slots import AdapterSlots
from baton.models.parallel import Shard
from baton.models.spec import ModelSpec
from baton.proto.kv import GroupLayout
from baton.proto.steps import Span


@dataclass
class Rank:
    device: torch.device
    dtype: torch.dtype
    fp8_kv: bool
    kernels: Kernels
    shard: Shard
    table: RowTable
    block_size: int
    windows: tuple[int, ...] = (0,)  # by lane
    adapters: AdapterSlots | None = None
    graphs: Graphs = field(default_factory=Graphs)
    cache: Cache = field(init=False)  # made when the models have said what groups they need

    @property
    def lanes(self) -> int:
        return len(self.windows)

    def attention_tiling(self, heads: int, kv_heads: int) -> Tiling:
        if self.device.type != "cuda":
            return Tiling.fit(heads, kv_heads, 1)
        from baton.kernels.overlap_triton import has_little_shared_memory, processors

        small = has_little_shared_memory(self.device)
        return Tiling.fit(heads, kv_heads, processors(self.device), small)

    @property
    def card(self) -> str | None:
        cuda = self.device.type == "cuda"
        return str(torch.cuda.get_device_properties(self.device).uuid) if cuda else None

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def kv_group(self, name: str, spec: ModelSpec) -> Group:
        dtype = "float8_e4m3fn" if self.fp8_kv else self.dtype_name
        tiers = -(-spec.layers // self.lanes)
        layout = GroupLayout(name, tiers, 2, spec.kv_heads, spec.head_dim, dtype)
        heads = self.shard.heads(spec.heads, spec.kv_heads).kv
        return Group(layout, heads, self.shard.layers(tiers))

    def slots(self, blocks: Collection[int]) -> Tensor:
        """All slots of these blocks, on the device."""
        tokens = range(len(blocks) * self.block_size)
        return upload(slots_of(list(blocks), self.block_size, tokens), self.device)

    def idle_decodes(self, count: int, adapter: int = 0) -> list[Span]:
        """Spans that cost what real ones with no context do, and change nothing."""
        return [Span(self.table.idle_row, 0, 1, 1, (0,), adapter=adapter)] * count
