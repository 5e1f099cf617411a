"""The cluster of real workers that the router's tests share."""

import os
import threading

from tests import ROOT
from tests.services.router import processors
from tests.support.cluster import Cluster
from tests.support.two_hosts import TwoHosts

PEER_TIMEOUT = ("--peer-timeout", "1.5")
# A few prompts fill a prefill worker, and a burst makes a decode worker preempt.
FLAGS = {"prefill": ("--num-blocks", "64"), "decode": ("--num-blocks", "256")}


class Fleet(Cluster):
    """Its workers have `processors` installed."""

    def __init__(self, model, folder, encoders=False):
        super().__init__(model, gateway_flags=PEER_TIMEOUT)
        self.folder = folder
        self.roles = [*FLAGS, *["encode"] * encoders]
        self.has_gateway = threading.Event()  # clear while a killed one is being replaced
        self.has_gateway.set()
        self.resumed_streams = self.earlier_migrations = 0  # the latter, of killed gateways
        processors.install(folder)

    def start(self, name, command, env=None):
        path = os.pathsep.join([str(self.folder), str(ROOT)])
        return super().start(name, command, env and env | {"PYTHONPATH": path})


class TwoHostFleet(Fleet, TwoHosts):
    def add_worker(self, role, *flags):
        return super().add_worker(role, *flags, spread=role != "encode")


def living(cluster, *roles):
    return [s for s in cluster.services if s.name in roles and s.process.poll() is None]


def replenish(cluster):
    """Two workers of each role, replacing any that were killed."""
    for role in cluster.roles:
        for _ in range(2 - len(living(cluster, role))):
            cluster.add_worker(role, *PEER_TIMEOUT, *FLAGS.get(role, ()))
    cluster.wait_ready()
