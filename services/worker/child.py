"""The process of a rank that another rank of its host has started."""

import signal
import sys
from multiprocessing.connection import Connection

import msgspec

from baton.proto.errors import SetupError
from baton.services.common.logs import set_up_logging
from baton.services.worker.main import run_rank
from baton.services.worker.ranks.setup import RankSetup


def _run(parent: Connection) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # the parent decides when to stop
        signal.signal(number, signal.SIG_IGN)
    setup = msgspec.msgpack.decode(parent.recv_bytes(), type=RankSetup)
    level = setup.cluster.log_level
    set_up_logging("warning" if level == "info" and setup.rank else level)
    run_rank(setup, parent)


if __name__ == "__main__":
    try:
        _run(Connection(int(sys.argv[1])))
    except SetupError as error:
        sys.exit(f"error: {error}")
