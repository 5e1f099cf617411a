"""Log-probabilities, computed on the device and read when their step has ended."""

import torch
from torch import Tensor

from baton.kernels.backend import Kernels
from baton.proto.sampling import MAX_LOGPROBS, Logprob, LogprobsMode

_LOWEST = -9999.0  # JSON has no infinity


class Scores:
    """For each row of logits: the log-probabilities of a given token and of the likeliest ones."""

    def __init__(
        self, kernels: Kernels, logits: Tensor, tokens: Tensor, mode: LogprobsMode
    ) -> None:
        if mode.endswith("_logits"):
            logprobs = logits.to(torch.float32, copy=True)
        else:
            logprobs = kernels.log_softmax(logits)
        logprobs.nan_to_num_(_LOWEST, neginf=_LOWEST)
        values, ids = kernels.top_tokens(logprobs, min(MAX_LOGPROBS, logits.shape[1]))
        own = logprobs.gather(1, tokens[:, None].long()).flatten()
        self._host = [each.to("cpu", non_blocking=True) for each in (own, ids, values)]

    def read(self, top_counts: list[int]) -> list[Logprob]:
        rows = zip(*(each.tolist() for each in self._host), top_counts, strict=True)
        return [Logprob(own, ids[:count], values[:count]) for own, ids, values, count in rows]

    def __len__(self) -> int:
        return len(self._host[0])
