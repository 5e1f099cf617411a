"""A rank after the first of its replica. It executes the commands that the first one sends."""

import contextlib
import signal
import threading
from queue import SimpleQueue
from typing import Any, NoReturn

from baton.engine.media.tower_runner import TowerInputError
from baton.proto.codec import Decoder, encode
from baton.proto.ranks import Command
from baton.proto.steps import PackedStep
from baton.proto.world import DrainAll
from baton.services.worker.ranks.local import LocalRank, PoolingRank, finish_loading
from baton.services.worker.ranks.setup import RankSetup
from baton.services.worker.ranks.world import World


def follow(setup: RankSetup, world: World, pools: bool) -> NoReturn:
    """Runs until the world ends. `pools` is true if the model is an encoder."""
    commands: SimpleQueue[Any] = SimpleQueue()
    decoder: Decoder[Any] = Decoder(PackedStep if pools else Command)
    world.on_frame = lambda frame: commands.put(decoder.decode(frame))
    leader = setup.global_rank - setup.rank
    if pools:
        model = PoolingRank(setup, world).model
        finish_loading(world, model.fingerprint, None)
        _drain_on_sigterm(world, leader)
        while True:
            model.runner.launch(commands.get())
    rank = LocalRank(setup, world, lambda event: world.post(leader, encode(event)))
    finish_loading(world, rank.model.fingerprint, rank.endpoints)
    _drain_on_sigterm(world, leader)
    while True:
        with contextlib.suppress(TowerInputError):  # the first rank has it too, and ends the job
            rank.execute(commands.get())


def _drain_on_sigterm(world: World, leader: int) -> None:
    """Makes SIGTERM ask for a drain, so that this host works on until the worker has drained."""

    def drain(*_: object) -> None:
        signal.signal(signal.SIGTERM, stop)
        # In a thread, because this one may have been interrupted while it held a line's lock.
        threading.Thread(target=world.send, args=(leader, DrainAll()), daemon=True).start()

    if world.placement.parent is None:
        stop = signal.signal(signal.SIGTERM, drain)
