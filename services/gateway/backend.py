"""The interface of what generates tokens: the router, or an engine in this process."""

from typing import Protocol, Self

from baton.proto.control import Output
from baton.proto.media import PromptMedia
from baton.proto.sampling import Logprob, SamplingParams
from baton.services.router import Admission, ModelLimits, Trace, Unfinished


class OutputStream(Protocol):
    """The outputs of one prompt's choices. `router.Generation` documents each member."""

    cached_tokens: int
    prompt_logprobs: list[Logprob] | None
    trace: Trace

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *_: object) -> None: ...

    def __aiter__(self) -> Self: ...

    async def __anext__(self) -> list[Output]: ...

    def stop(self, choice: int) -> None: ...


class Backend(Protocol):
    def limits(self) -> ModelLimits: ...

    def generate(
        self,
        prompt: list[int],
        params: SamplingParams,
        n: int,
        admission: Admission,
        media: PromptMedia | None = None,
        only: Unfinished | None = None,
    ) -> OutputStream:
        """Generates `n` choices, or continues `only` some of them."""
