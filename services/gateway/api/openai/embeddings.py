"""/v1/embeddings. Workers pool the hidden states; the gateway truncates and normalises."""

import base64
import time
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from baton.services.gateway.api.openai.fields import Prompts, read_prompts
from baton.services.gateway.api.openai.formatter import PromptTokensDetails
from baton.services.gateway.api.unsupported import Unsupported, refuse_unsupported
from baton.services.gateway.errors import ApiError, bad_field
from baton.services.gateway.http.bodies import convert
from baton.services.gateway.http.lazy_json import LazyArray, lazy_map
from baton.services.gateway.request import (
    Delta,
    Json,
    Positive,
    Sampling,
    ServingOptions,
    TextRequest,
)
from baton.services.gateway.run import Run

_UNSUPPORTED: Unsupported = {
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "messages": (),
    "normalize": (True,),
    "stream": (False,),
    "use_activation": (True,),
}
_FLOAT32 = np.dtype("<f4")


class EmbeddingsBody(Struct, kw_only=True):
    model: str = ""
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    # vLLM's two names for scaling to length 1, even if the checkpoint does not ask for it.
    normalize: bool = False
    use_activation: bool = False
    add_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None


def parse_embeddings(fields: Json) -> tuple[EmbeddingsBody, TextRequest]:
    refuse_unsupported(fields, _UNSUPPORTED)
    body = convert(fields, EmbeddingsBody)
    return body, TextRequest(
        model=body.model,
        prompts=read_prompts("input", body.input),
        prompt_field="input",
        sampling=Sampling(
            temperature=0,
            add_special_tokens=body.add_special_tokens,
            truncate_prompt_tokens=body.truncate_prompt_tokens,
        ),
        serving=convert(fields, ServingOptions),
        max_tokens=0,
        embed=True,
    )


class Embedding(Struct, kw_only=True):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str


class EmbeddingsUsage(Struct):
    prompt_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class Embeddings(Struct, kw_only=True):
    id: str
    object: Literal["list"] = "list"
    created: int
    model: str
    system_fingerprint: str | None
    data: LazyArray[Embedding]
    usage: EmbeddingsUsage


class EmbeddingsFormatter:
    def __init__(self, run: Run, body: EmbeddingsBody) -> None:
        self._run, self._body = run, body
        config = run.config
        self._normalizes = config.normalizes_embeddings or body.normalize or body.use_activation
        if body.dimensions is None:
            return
        if not (config.is_matryoshka or config.matryoshka_dimensions):
            # Clients match on these words, and ask again without the field.
            raise bad_field("dimensions", "this model does not support matryoshka representation")
        if (allowed := config.matryoshka_dimensions) and body.dimensions not in allowed:
            raise bad_field("dimensions", f"must be one of {allowed}")

    def response(self, choices: list[Delta]) -> Embeddings:
        run = self._run
        # Eagerly, so that an error precedes the response.
        vectors = list(map(self._scaled, run.embeddings))
        details = PromptTokensDetails(run.cached_tokens)
        return Embeddings(
            id=f"embd-{run.id}",
            created=int(time.time()),
            model=run.model,
            system_fingerprint=run.system_fingerprint,
            data=lazy_map(self._item, range(len(vectors)), vectors),
            usage=EmbeddingsUsage(run.prompt_tokens, run.prompt_tokens, details),
        )

    def _scaled(self, state: bytes) -> NDArray[np.float32]:
        size = self._body.dimensions
        vector = np.frombuffer(state, _FLOAT32)[:size].astype(np.float64)
        length = np.linalg.norm(vector) if self._normalizes else 1
        if not (len(vector) and np.isfinite(vector).all() and length):
            raise ApiError(500, "The worker gave no embedding that can be normalised.")
        if size and size > len(vector):
            raise bad_field("dimensions", f"may be {len(vector)} at most")
        return (vector / length).astype(_FLOAT32)

    def _item(self, index: int, vector: NDArray[np.float32]) -> Embedding:
        as_text = self._body.encoding_format == "base64"
        embedding = base64.b64encode(vector.tobytes()).decode() if as_text else vector.tolist()
        return Embedding(index=index, embedding=embedding)
