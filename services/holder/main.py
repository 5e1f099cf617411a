"""The holder process: it loads shared weights, publishes their IPC handles, and stays alive."""

import logging
import signal
import sys
from pathlib import Path

import msgspec

from baton.engine.execution.loading import load_weights
from baton.engine.execution.pool_size import reserved_bytes
from baton.engine.memory import GB
from baton.models.loading.hub import fetch_checkpoint
from baton.models.loading.overrides import overridden
from baton.proto.errors import SetupError
from baton.services.common.logs import set_up_logging
from baton.services.common.shared_weights.setup import CONTEXT_BYTES, HolderSetup
from baton.services.common.shared_weights.stores import HolderStore

_log = logging.getLogger("baton.services.holder.main")


def run_holder(setup: HolderSetup) -> None:
    set_up_logging(setup.log_level)
    real, store = setup.engine.load_format != "dummy", HolderStore()
    checkpoint = fetch_checkpoint(setup.model, setup.revision, weights=real)
    checkpoint = overridden(checkpoint, setup.hf_overrides)
    device = load_weights(checkpoint, setup.engine, store)
    # This waits for the device and frees torch's cache, which must precede the manifest: on seeing
    # that, workers read the weights and measure the card's free memory.
    size = reserved_bytes(device)
    store.publish(Path(setup.offer_path), (size + CONTEXT_BYTES) // setup.workers)
    _log.info("holding %.2f GB of weights on %s for %d workers", size / GB, device, setup.workers)
    while True:
        signal.pause()


if __name__ == "__main__":
    try:
        run_holder(msgspec.json.decode(sys.argv[1], type=HolderSetup))
    except SetupError as error:
        sys.exit(f"error: {error}")
