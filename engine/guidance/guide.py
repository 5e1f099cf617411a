"""Which tokens may come next. A mask has one bit a token, and is rebuilt from the tokens alone."""

from dataclasses import dataclass, replace

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from baton.proto.sampling import Ban

Mask = NDArray[np.uint8]  # bit `id % 8` of byte `id // 8` allows a token; whole 32-bit words


def mask_of(tokens: tuple[int, ...] | None, vocab_size: int) -> Mask:
    """None allows all."""
    allowed = np.zeros(-(-vocab_size // 32) * 32, bool)
    allowed[slice(vocab_size) if tokens is None else list(tokens)] = True
    return np.packbits(allowed, bitorder="little")


@dataclass
class Guide:
    allowed: Mask
    bans: tuple[Ban, ...]
    stop_ids: tuple[int, ...]
    matcher: LLMatcher | None
    _read: int = 0  # output tokens that the matcher has consumed

    def copy(self) -> "Guide":
        return replace(self, matcher=self.matcher and self.matcher.deep_copy())

    @property
    def error(self) -> str:
        """Why a mask allows nothing."""
        if self.matcher and self.matcher.is_error():
            return f"the grammar failed: {self.matcher.get_error().splitlines()[0][:300]}"
        return "its constraints leave no token to choose"

    def masks(self, output: list[int], drafts: list[int]) -> list[Mask]:
        """For the next token, and for the one after each draft that could be accepted."""
        if self.matcher:
            self.matcher.consume_tokens(output[self._read :])
            self._read = len(output)
        masks = [self._mask(output)]
        for count, draft in enumerate(drafts, 1):
            if draft in self.stop_ids or not masks[-1][draft // 8] >> draft % 8 & 1:
                break
            if self.matcher:
                self.matcher.consume_token(draft)
            masks.append(self._mask(output + drafts[:count]))
        if self.matcher:
            self.matcher.rollback(len(masks) - 1)
        return masks

    def _mask(self, output: list[int]) -> Mask:
        mask = self.allowed.copy()
        if self.matcher:
            bits = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
            mask &= 0 if self.matcher.is_error() else bits[: len(mask)]
        for ban in self.bans:
            *lead, last = ban.tokens
            applies = ban.start <= len(output) and (ban.end is None or len(output) < ban.end)
            if applies and (not lead or output[-len(lead) :] == lead):
                mask[last // 8] &= 0xFF ^ (1 << last % 8)
        return mask
