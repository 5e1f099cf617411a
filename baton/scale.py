"""`baton scale`: sets the number of workers of this user's running `baton up`."""

from baton.proto.errors import SetupError
from baton.services.common.shared_weights.setup import LOAD_SECONDS
from baton.services.launcher.control import Counts, call

_STATUS_SECONDS = 10


def run_scale(url: str, wanted: Counts) -> None:
    """Returns once new workers serve and drained ones have exited, and prints the counts."""
    answer = call(url, wanted, 2 * LOAD_SECONDS if wanted else _STATUS_SECONDS)
    if answer.counts:
        print(" ".join(f"--{role} {count}" for role, count in answer.counts.items()))
    if answer.error:
        raise SetupError(answer.error)
