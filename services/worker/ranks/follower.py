"""The process of a rank after the first. It executes the commands that come down its pipe."""

import contextlib
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import msgspec

from baton.engine.media.tower_runner import TowerInputError
from baton.proto.codec import Decoder, encode
from baton.proto.errors import SetupError
from baton.proto.ranks import Command
from baton.proto.steps import PackedStep
from baton.services.common.logs import set_up_logging
from baton.services.worker.ranks.local import LocalRank, PoolingRank, RankSetup


def _follow(pipe: Connection) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # the first rank decides when to stop
        signal.signal(number, signal.SIG_IGN)
    setup = msgspec.msgpack.decode(pipe.recv_bytes(), type=RankSetup)
    set_up_logging("warning" if setup.cluster.log_level == "info" else setup.cluster.log_level)
    commands: SimpleQueue[Any] = SimpleQueue()
    writing = threading.Lock()

    def read() -> None:
        decoder: Decoder[Any] = Decoder(PackedStep if setup.pools else Command)
        try:
            while True:
                commands.put(decoder.decode(pipe.recv_bytes()))
        finally:  # the first rank has died, and the main thread may be stuck in a collective
            setup.remove_rendezvous()
            os._exit(0)

    def notify(message: msgspec.Struct) -> None:
        with writing:
            pipe.send_bytes(encode(message))

    threading.Thread(target=read, daemon=True).start()
    if setup.pools:
        runner = PoolingRank(setup).model.runner
        while True:
            runner.launch(commands.get())
    rank = LocalRank(setup, notify)
    notify(rank.endpoints)
    while True:
        with contextlib.suppress(TowerInputError):  # the first rank has it too, and ends the job
            rank.execute(commands.get())


if __name__ == "__main__":
    try:
        _follow(Connection(int(sys.argv[1])))
    except SetupError as error:
        sys.exit(f"error: {error}")
