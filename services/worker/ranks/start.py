"""Opens the world of a worker's process, and starts the other ranks of its host as children."""

import fcntl
import os
import shutil
import socket
import subprocess
import tempfile
from dataclasses import replace
from multiprocessing.connection import Connection

import msgspec

from baton.models.loading.hub import Checkpoint
from baton.proto.errors import SetupError
from baton.proto.secret import new_secret
from baton.services.common.processes import Process, python_module
from baton.services.common.settings import is_loopback
from baton.services.worker.ranks.setup import RankSetup
from baton.services.worker.ranks.world import World

_CHILD_MODULE = "baton.services.worker.child"


def open_world(
    setup: RankSetup, checkpoint: Checkpoint, parent: Connection | None
) -> tuple[RankSetup, World]:
    """Returns `setup` with what the ranks share, and a world that has yet to `meet`."""
    if parent is None:
        setup = _prepare(setup)
    placement, children = setup.placement, list[Process]()
    world = World(
        placement,
        setup.world_secret,
        setup.facts(checkpoint),
        setup.cluster.peer_timeout,
        replicas=placement.size // setup.engine.ranks,
    )

    def clean_up() -> None:
        for child in children:
            child.kill()  # a frozen one would keep its card's memory
        if setup.store_file:  # no earlier: NCCL reads the file at each group's first use
            shutil.rmtree(os.path.dirname(setup.store_file), ignore_errors=True)
        for child in children:
            child.wait(30)

    world.before_exit = clean_up
    if parent is not None and placement.parent is not None:
        world.add_pipe(placement.parent, parent)
    if setup.global_rank == 0:  # on one host it has taken a free port
        placement = replace(placement, master_port=int(world.address.rpartition(":")[2]))
    for rank in placement.children:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [*python_module(_CHILD_MODULE), str(theirs.fileno())]
            children.append(subprocess.Popen(command, pass_fds=[theirs.fileno()]))
        pipe, own = Connection(ours.detach()), replace(placement, rank=rank)
        pipe.send_bytes(msgspec.msgpack.encode(replace(setup, placement=own)))
        world.add_pipe(rank, pipe)
    return setup, world


def _prepare(setup: RankSetup) -> RankSetup:
    placement, cluster = setup.placement, setup.cluster
    if placement.is_one_tree:
        folder = tempfile.mkdtemp(prefix="baton-")
        # The lock keeps systemd-tmpfiles from deleting the folder as old.
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
        return replace(setup, world_secret=new_secret(), store_file=os.path.join(folder, "ranks"))
    cluster.check_listening(placement.master, "--master-addr")
    if is_loopback(setup.advertised_host) and not is_loopback(placement.own_address):
        raise SetupError(
            "each host of a worker takes in its own KV, so none can stay on loopback: "
            f"pass --host {placement.own_address}"
        )
    return replace(setup, world_secret=cluster.secret())
