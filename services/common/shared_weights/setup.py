"""The constants and settings that the launcher, a holder and its workers share. No torch."""

import os
from dataclasses import dataclass

from baton.engine.config import EngineConfig

OFFER_VARIABLE = "BATON_WEIGHTS_OFFER"  # tells a worker its holder's `offer_path`
FILE_VARIABLE = "BATON_WEIGHTS_FILE"  # tells a CPU worker the path of its `FileStore`
CANNOT_SHARE = os.EX_UNAVAILABLE  # the exit status of a holder or a worker if CUDA IPC fails
CONTEXT_BYTES = 500_000_000  # a holder's CUDA context, which torch's allocator does not count
LOAD_SECONDS = 3600  # long enough for a large model on a slow disk


@dataclass(frozen=True)
class HolderSetup:
    model: str
    revision: str | None
    engine: EngineConfig  # that of any one of its workers
    workers: int
    offer_path: str  # a file that appears when the weights are loaded
    log_level: str
    hf_overrides: str | None = None
