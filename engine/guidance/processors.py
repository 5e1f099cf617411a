"""Functions that change one row of logits: Baton's own, and those that the operator installs.

An entry point of the group `baton.logits_processors` names a function
`(logits, prompt, output, **arguments) -> logits`. It must depend on nothing else, because it is
called on any worker, on every rank, and for drafts that are then thrown away.
"""

import functools
import json
from collections.abc import Callable
from importlib.metadata import entry_points

import torch
from torch import Tensor

from baton.engine.guidance.timestamps import whisper_timestamps
from baton.proto.errors import SetupError
from baton.proto.sampling import SamplingParams
from baton.proto.steps import Processing

GROUP = "baton.logits_processors"


@functools.cache
def installed() -> dict[str, Callable[..., Tensor]]:
    try:
        own = {"whisper_timestamps": whisper_timestamps}
        return {**own, **{entry.name: entry.load() for entry in entry_points(group=GROUP)}}
    except Exception as error:
        raise SetupError(f"a logits processor cannot be loaded: {error!r}") from error


def needs_processing(params: SamplingParams) -> bool:
    return bool(params.processors) or (params.typical_p < 1 and params.temperature > 0)


def process(logits: Tensor, task: Processing) -> Tensor:
    """Applies a sample's processors to its logits, `[vocabulary]` in float32."""
    for processor in task.processors:
        arguments = json.loads(processor.arguments)
        logits = installed()[processor.name](logits, task.prompt, task.output, **arguments)
    if task.typical_p < 1 and task.temperature > 0:
        logits = _keep_typical(logits, task.typical_p, max(task.temperature, 1e-5))
    return logits


def _keep_typical(logits: Tensor, mass: float, temperature: float) -> Tensor:
    """Keeps the tokens whose surprise is nearest to the entropy, until they make up `mass`."""
    logprobs = (logits / temperature).log_softmax(-1)
    distance = (logprobs - (logprobs * logprobs.exp()).nansum()).abs()
    ranked = distance.sort()
    last = (logprobs[ranked.indices].exp().cumsum(-1) < mass).sum().clamp(max=len(logits) - 1)
    return logits.masked_fill(distance > ranked.values.gather(0, last[None]), -torch.inf)
