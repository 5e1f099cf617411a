"""Baton, a disaggregated LLM server."""

from typing import TYPE_CHECKING

from baton.openmp import stop_spinning
from baton.proto.release import VERSION

if TYPE_CHECKING:
    from baton.offline.llm import LLM

__all__ = ["LLM"]
__version__ = VERSION

stop_spinning()  # here, since every way to run a model imports this before torch


def __getattr__(name: str) -> object:
    if name == "LLM":  # it imports torch, which no command should wait for
        from baton.offline.llm import LLM

        return LLM
    raise AttributeError(f"module 'baton' has no attribute {name!r}")
