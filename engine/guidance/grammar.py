"""A parser's position in a grammar. Advancing it does not block other threads."""

import functools
import time
from dataclasses import dataclass, replace

import numpy as np
from llguidance import LLExecutor, LLMatcher
from numpy.typing import NDArray

_QUICK_SECONDS = 0.0005


@functools.cache
def _executor() -> LLExecutor:
    return LLExecutor()


@dataclass
class Grammar:
    _matcher: LLMatcher
    # llguidance keeps the GIL while it consumes a token, which can take a tenth of a second, unless
    # its executor is given several matchers. This dummy is the second one.
    _spare: LLMatcher
    _heavy: bool = False

    def copy(self) -> "Grammar":
        return replace(self, _matcher=self._matcher.deep_copy(), _spare=self._spare.deep_copy())

    @property
    def error(self) -> str:
        return self._matcher.get_error()

    def consume(self, token: int) -> None:
        if self._heavy:
            _executor().consume_token_par([(self._matcher, token), (self._spare, token)])
        else:
            started = time.thread_time()
            self._matcher.consume_token(token)
            self._heavy = time.thread_time() - started > _QUICK_SECONDS

    def take_back(self, tokens: int) -> None:
        if tokens:
            self._matcher.rollback(tokens)

    def restrict(self, mask: NDArray[np.uint8]) -> None:
        """Clears the bits of the tokens that cannot come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        mask &= 0 if self._matcher.is_error() else bits[: len(mask)]
