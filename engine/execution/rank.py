"""What the models on one device share: a target and its draft have the same rows and blocks."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from baton.engine.execution.graphs import Graphs
from baton.engine.execution.records import Records
from baton.engine.execution.row_table import RowTable
from baton.engine.execution.state_plan import StatePlan, StateSpecs, plan_state
from baton.kernels.attention.plan import Tiling
from baton.kernels.backend import Kernels
from baton.kernels.state.cache import Cache, slots_of, upload
from baton.models.exchange import ExpertExchange
from baton.models.lora.slots import AdapterSlots
from baton.models.parallel import Shard
from baton.proto.steps import Span


@dataclass
class Rank:
    """One device, with its kernels, its shard of the model, its rows and its cache."""

    device: torch.device
    dtype: torch.dtype
    fp8_kv: bool
    kernels: Kernels
    shard: Shard
    num_rows: int
    block_size: int
    adapters: AdapterSlots | None = None
    exchange: ExpertExchange | None = None  # set if the target's experts span the replicas
    graphs: Graphs = field(default_factory=Graphs)
    mrope_rows: set[int] = field(default_factory=set)  # those whose pictures change positions
    # `make_state` sets these, once the models have given their state specs.
    plan: StatePlan = field(init=False)
    table: RowTable = field(init=False)
    cache: Cache = field(init=False)
    records: Records = field(init=False)

    def make_state(
        self, models: Mapping[str, StateSpecs], context: int, vocab_size: int, samples: int
    ) -> None:
        """Makes the rows, and a cache that has no usable block yet."""
        kv_dtype = "float8_e4m3fn" if self.fp8_kv else self.dtype_name
        self.plan = plan_state(models, self.shard, self.block_size, self.dtype_name, kv_dtype)
        self.table = RowTable(self.num_rows, context, self.plan.cache, vocab_size, self.device)
        self.cache = Cache(self.plan.pool, self.device)
        self.records = Records(self.plan, samples, self.dtype, self.device)

    def attention_tiling(self, heads: int, kv_heads: int) -> Tiling:
        if self.device.type != "cuda":
            return Tiling.fit(heads, kv_heads, 1)
        from baton.kernels.overlap_triton import has_little_shared_memory, processors

        small = has_little_shared_memory(self.device)
        return Tiling.fit(heads, kv_heads, processors(self.device), small)

    @property
    def supports_graphs(self) -> bool:
        """True if all of a step's collectives work inside a CUDA graph."""
        exchange = self.exchange
        return self.shard.supports_graphs and (not exchange or exchange.dispatcher.supports_graphs)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def slots(self, group: int, blocks: Collection[int]) -> Tensor:
        """All slots of these blocks, on the device."""
        size = self.cache.layout.slots_per_block(group)
        return upload(slots_of(list(blocks), size, range(len(blocks) * size)), self.device)

    def copy_slots(
        self, group: int, read: Tensor, written: Tensor, source: list[Tensor], target: list[Tensor]
    ) -> None:
        """Copies slots in every tensor of `group`, from one pool to another or the same."""
        for index in self.cache.layout.shards_of(group):
            if len(source[index]):  # a pipeline stage may have none of its layers
                self.kernels.copy_slots(source[index], read, target[index], written)

    def idle_decodes(self, count: int, adapter: int = 0) -> list[Span]:
        """Padding spans for warm-up and timing. They cost as much as decodes with no context."""
        return [Span(self.table.idle_row, 0, 1, 1, (0,), adapter=adapter)] * count
