"""The running sequences' state on the device, which changes by one upload a step."""

import struct
from collections.abc import Collection
from itertools import accumulate

import numpy as np
import torch

from baton.engine.cache.layout import CacheLayout
from baton.engine.execution.scatter import Run, Scatter
from baton.kernels.state.cache import upload
from baton.kernels.state.rows import MAX_RUN, STOP_IDS_WIDTH, Rows
from baton.proto.sampling import MAX_LOGIT_BIASES
from baton.proto.steps import NewRow, Patch, RowState, StepPlan

_FLOAT_PARAMS = ("top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_FLOATS = {"temperature", "bias_values", *_FLOAT_PARAMS}
_SCALARS = Rows._fields[: Rows._fields.index("bias_ids")]
_SCALAR_FORMAT = "<" + "".join("f" if name in _FLOATS else "i" for name in _SCALARS)
_GREEDY_BELOW = 1e-5  # dividing by less would overflow


class RowTable:
    def __init__(
        self, rows: int, context: int, layout: CacheLayout, vocab_size: int, device: torch.device
    ) -> None:
        self.idle_row = rows  # one more, which is never used, for padding to point at
        self._vocab_size = vocab_size
        # The groups' block tables lie side by side. A recurrent one begins with a `RowState`.
        entries, head = -(-context // layout.block_size), len(RowState._fields)
        ends = list(accumulate(entries + head * policy.is_recurrent for policy in layout.policies))
        self._group_starts = [0, *ends]
        vectors = {
            "bias_ids": MAX_LOGIT_BIASES,
            "bias_values": MAX_LOGIT_BIASES,
            "stop_ids": STOP_IDS_WIDTH,
            "block_table": ends[-1],
            "tokens": context + MAX_RUN,
        }
        self._columns, width = {}, 0
        for name in Rows._fields:
            self._columns[name] = width
            width += vectors.get(name, 1)
        self._table = torch.zeros(rows + 1, width, dtype=torch.int32, device=device)
        self._width, self.scatter = width, Scatter(self._table)

        views = {}
        for name, start in self._columns.items():
            table = self._table.view(torch.float32) if name in _FLOATS else self._table
            views[name] = (
                table[:, start : start + vectors[name]] if name in vectors else table[:, start]
            )
        tables = views.pop("block_table")
        self.groups = [Rows(**views, block_table=tables[:, end - entries : end]) for end in ends]
        self.rows = self.groups[0]
        self.row_states = tables[:, self._group_starts[-2] :][
            :, :head
        ]  # if the last group is recurrent
        self.rows.stop_ids.fill_(-1)
        for neutral in (self.rows.top_p, self.rows.repetition_penalty):
            neutral.fill_(1)

    def apply(self, plan: StepPlan) -> None:
        runs = [run for new in plan.rows for run in self._new_row(new)]
        runs += [
            self._run(p.row, "block_table", p.values, self._group_starts[p.group] + p.start)
            for p in plan.blocks
        ]
        for patch in plan.newest:
            runs.append(self._run(patch.row, "tokens", patch.values, patch.start))
            runs.append(self._run(patch.row, "length", [patch.start + len(patch.values)]))
        if runs:
            self.scatter.write(runs)
        if plan.drafts:
            self._write_drafts(plan.drafts)

    def _write_drafts(self, patches: list[Patch]) -> None:
        entries = [
            (p.row, at, token) for p in patches for at, token in enumerate(p.values, p.start)
        ]
        row, position, token = upload(np.array(entries, np.int32), self._table.device).T
        tokens = self.rows.tokens
        ahead = position >= self.rows.length[row]
        tokens[row, position] = torch.where(ahead, token, tokens[row, position])

    def _new_row(self, new: NewRow) -> list[Run]:
        params = new.params
        greedy = params.temperature < _GREEDY_BELOW or params.top_k == 1
        seed_low, seed_high = struct.unpack("<ii", struct.pack("<q", params.seed))
        scalars: dict[str, float] = {
            "length": new.length,
            "limit": new.limit,
            "prompt_length": new.prompt_length,
            "min_length": new.prompt_length + min(params.min_tokens, new.limit),
            "seed_low": seed_low,
            "seed_high": seed_high,
            "temperature": 0 if greedy else params.temperature,
            "top_k": params.top_k if params.top_k < self._vocab_size else 0,
            **{name: getattr(params, name) for name in _FLOAT_PARAMS},
            "num_biases": len(params.logit_bias),
        }
        packed = struct.pack(_SCALAR_FORMAT, *(scalars[name] for name in _SCALARS))
        stop_ids = new.stop_ids + (-1,) * (STOP_IDS_WIDTH - len(new.stop_ids))
        runs = [
            (new.row * self._width, packed),
            self._run(new.row, "tokens", new.tokens, new.length - len(new.tokens)),
            self._run(new.row, "stop_ids", stop_ids),
        ]
        if biases := params.logit_bias:
            runs.append(self._run(new.row, "bias_ids", biases.keys()))
            runs.append(self._run(new.row, "bias_values", biases.values()))
        return runs

    def _run(self, row: int, name: str, values: Collection[float], start: int = 0) -> Run:
        bits = struct.pack(f"<{len(values)}{'f' if name in _FLOATS else 'i'}", *values)
        return row * self._width + self._columns[name] + start, bits
