"""Estimates a worker's memory and step times from the sizes of its model and its card.

The constants are fitted to the H100's and H200's figures in docs/performance.md, except those of
collectives, which have never been measured.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from baton.engine.config import EngineConfig
from baton.engine.scheduling.budget import usual_step
from baton.engine.scheduling.step_meter import StepSize
from baton.plan.cards import Card
from baton.plan.shape import Attention, ModelShape
from baton.plan.worker import WorkerModel
from baton.proto.control import Rates
from baton.services.launcher.plan import WORKING_BYTES

STEP_TOKENS, ROWS = 8192, 256  # a worker's defaults on a GPU

# The shares of the card's bandwidth and FLOP/s that each kind of work reaches.
_WEIGHTS_READ, _STATE_READ, _LATENT_READ = 0.93, 0.87, 0.62
_DENSE, _ATTENTION, _LATENT_PROMPT, _LATENT_DECODE = 0.69, 0.49, 0.12, 0.2
_EXPERTS = 0.6  # of the dense products' rate
_EIGHT_BIT_SPEEDUP = 1.7
_LAYER_SECONDS, _EXPERT_LAYER_SECONDS = 19e-6, 23e-6  # between a layer's kernels
_ELEMENTWISE_BYTES = 23  # that norms and activations move, for each hidden value of each layer
_SCAN_FLOPS = 14  # for each byte of recurrent state, in the time of dense products
_COLLECTIVE_SECONDS, _COLLECTIVE_SHARE = 10e-6, 0.7


@dataclass(frozen=True)
class Roofline:
    """A worker of `tp` ranks, or `replicas` of those that share their experts."""

    model: ModelShape
    card: Card
    tp: int = 1
    replicas: int = 1

    @property
    def cards(self) -> int:
        return self.tp * self.replicas

    @property
    def weight_bytes(self) -> float:
        """The size of the weights on each card."""
        routed = self.model.routed_bytes
        return (self.model.weight_bytes - routed + routed / self.replicas) / self.tp

    @property
    def pool_bytes(self) -> float:
        """The size of each card's KV pool. Below 0 if the weights do not fit."""
        usable = 0.99 * self.card.memory_gb * 2**30
        return EngineConfig.gpu_memory_utilization * usable - self.weight_bytes - WORKING_BYTES

    def sequence_bytes(self, tokens: float) -> float:
        """What a sequence of that length takes of each card's pool."""
        kept = (
            self._token_bytes(a) * min(tokens, a.window or tokens) for a in self.model.attention
        )
        return sum(kept) + self.model.state_bytes / self.tp

    @property
    def context(self) -> int:
        """The longest sequence that fits, up to the model's context."""
        low, high = 0, self.model.context
        while low < high:
            middle = (low + high + 1) // 2
            fits = self.sequence_bytes(middle) <= self.pool_bytes
            low, high = (middle, high) if fits else (low, middle - 1)
        return low

    def token_seconds(self, context: float) -> float:
        """The time of a step that decodes one sequence."""
        return self.step_seconds([StepSize(1, context), *[StepSize()] * (self.replicas - 1)])

    def prompt_rate(self, length: float) -> float:
        """The tokens a second that it computes of prompts of that length, in full steps."""
        size = StepSize(0, 0, STEP_TOKENS, STEP_TOKENS * length / 2)
        return self.replicas * STEP_TOKENS / self.step_seconds([size] * self.replicas)

    def worker(self, usual_tokens: float, link_gbps: float) -> WorkerModel:
        """The simulation's model of this worker, whose sequences have about `usual_tokens`."""
        token_bytes = self.sequence_bytes(usual_tokens) / usual_tokens
        full, attending, whole = (
            self.step_seconds([StepSize(0, 0, STEP_TOKENS, pairs)] * self.replicas)
            for pairs in (0, STEP_TOKENS, STEP_TOKENS**2 / 2)
        )
        # Blocks that no sequence could hold would only slow the simulation.
        tokens = max(min(int(self.pool_bytes / token_bytes), 2**24), self.context + 256)
        limits = Rates(
            step_tokens=STEP_TOKENS,
            tokens_beside_decodes=usual_step(STEP_TOKENS / full),
            rows=ROWS,
            pool_tokens=tokens,
            full_prompt_step=whole,
            attention_parity=int(min(full / max(attending - full, 1e-12), 10**9)),
        )
        rate = link_gbps * 1e9 / 8 / token_bytes
        return WorkerModel(limits, self.step_seconds, self.context, rate, self.replicas)

    def step_seconds(self, sizes: Sequence[StepSize]) -> float:
        """The time of one step of each replica, which wait for each other at every mixture."""
        seconds = max(map(self._own_seconds, sizes))
        model, ranks = self.model, self.cards
        if not model.routed_parameters:
            return seconds
        tokens = sum(size.decodes + size.prompt_tokens for size in sizes)
        read = model.routed_bytes * (1 - (1 - model.routed_share) ** tokens) / self._weights_rate
        work = 2 * model.routed_parameters * model.routed_share * tokens
        seconds += _longer(read, work / (_EXPERTS * self._product_rate)) / ranks
        return seconds + model.expert_layers * self._collective(tokens, ranks) * (self.replicas > 1)

    def _own_seconds(self, size: StepSize) -> float:
        """The time of a step's work, without the routed experts."""
        model, (decodes, keys, prompt_tokens, pairs) = self.model, size
        tokens, bandwidth = decodes + prompt_tokens, self.card.bandwidth_gbs * 1e9
        work = 2 * model.dense_parameters * tokens / self._product_rate
        work += 2 * model.head_parameters * decodes / (_DENSE * self.card.tflops * 1e12)
        divided = _longer(
            (model.dense_bytes + 2 * model.head_parameters) / self._weights_rate, work
        )
        divided += model.state_bytes * (
            2 * decodes / (_STATE_READ * bandwidth)
            + _SCAN_FLOPS * prompt_tokens / self._product_rate
        )
        seconds = divided / self.tp
        seconds += model.layers * _LAYER_SECONDS + model.expert_layers * _EXPERT_LAYER_SECONDS
        seconds += (
            model.layers * model.hidden_size * _ELEMENTWISE_BYTES * tokens / self._weights_rate
        )
        for reach, key_seconds, pair_seconds in self._attention:
            seconds += key_seconds * min(keys, reach * decodes)
            seconds += pair_seconds * min(pairs, reach * prompt_tokens)
        return seconds + 2 * model.layers * self._collective(tokens, self.tp)

    def _collective(self, tokens: int, ranks: int) -> float:
        """The time of an all-reduce of the tokens' hidden states, or of a gather and a scatter."""
        if ranks == 1:
            return 0
        moved = 2 * (ranks - 1) / ranks * tokens * 2 * self.model.hidden_size
        return _COLLECTIVE_SECONDS + moved / (_COLLECTIVE_SHARE * self.card.peer_gbs * 1e9)

    def _token_bytes(self, layers: Attention) -> float:
        """A token's KV on one card. With more ranks than KV heads, several hold the same one."""
        return layers.layers * layers.token_bytes * -(-layers.kv_heads // self.tp) / layers.kv_heads

    @cached_property
    def _attention(self) -> list[tuple[int, float, float]]:
        """By kind of layer: its reach, and the seconds for a key that is read and for a pair."""
        bandwidth, flops, kinds = self.card.bandwidth_gbs * 1e9, self.card.tflops * 1e12, []
        for each in self.model.attention:
            unit = each.layers * -(-each.heads // self.tp) * each.width / flops
            read = self._token_bytes(each) / bandwidth
            if each.is_latent:
                times = read / _LATENT_READ + 4 * unit / _LATENT_DECODE, unit / _LATENT_PROMPT
            else:
                times = read / _STATE_READ, 4 * unit / _ATTENTION
            kinds.append((each.reach or self.model.context, *times))
        return kinds

    @cached_property
    def _weights_rate(self) -> float:
        return _WEIGHTS_READ * self.card.bandwidth_gbs * 1e9

    @cached_property
    def _product_rate(self) -> float:
        speedup = _EIGHT_BIT_SPEEDUP if self.model.eight_bit and self.card.eight_bit else 1
        return _DENSE * speedup * self.card.tflops * 1e12


def _longer(reading: float, computing: float) -> float:
    """A product takes the longer of the two times, and more where they are close."""
    return float((reading**3 + computing**3) ** (1 / 3))
