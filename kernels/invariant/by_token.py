"""Makes kernels for a CPU invariant by giving them one token at a time.

PyTorch computes the last values of a loop, and of each thread's part of it, with other code than
the rest, and BLAS orders its sums by the shape. A lone token on one thread is treated alike.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from baton.kernels.experts.routing import Choices

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def by_token(kernel: Callable[_Parameters, _Result], *rows: int) -> Callable[_Parameters, _Result]:
    """Wraps `kernel` so that it runs on one token at a time.

    `rows` are the places of the arguments that have a row for each token, or are None.
    """

    @wraps(kernel)
    def run(*arguments: Any) -> Any:
        call: Callable[..., Any] = kernel
        if not (tokens := len(arguments[rows[0]])):
            return call(*arguments)
        own, results, threads = list(arguments), [], torch.get_num_threads()
        if threads > 1:
            torch.set_num_threads(1)
        try:
            for token in range(tokens):
                for at in rows:  # a copy, since BLAS minds the alignment too
                    if arguments[at] is not None:
                        own[at] = arguments[at][token : token + 1].clone()
                results.append(call(*own))
        finally:
            if threads > 1:
                torch.set_num_threads(threads)
        return _joined(results)

    return run  # type: ignore[return-value]


def _joined(results: list[Any]) -> Any:
    if isinstance(first := results[0], Tensor):
        return torch.cat(results)
    if isinstance(first, Choices):
        experts, shares = _joined([each[:2] for each in results])
        return Choices(experts, shares, first.num_experts)
    return tuple(map(torch.cat, zip(*results, strict=True)))
