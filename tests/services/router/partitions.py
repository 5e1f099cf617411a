"""A cluster with a network namespace for each service, and partitions between them.

`test_faults.py` runs this module in a new namespace, which becomes the router between the others.
"""

import contextlib
import os
import random
import secrets
import socket
import subprocess
import sys

from baton.services.launcher.local_redis import redis_command
from tests.services.router import chaos
from tests.services.router.fleet import PEER_TIMEOUT, living, replenish
from tests.support.cluster import Cluster, wait_for

REDIS, GATEWAY = "10.0.1.2", "10.0.2.2"  # the first two services to start


def ip(words, inside=()):
    subprocess.run([*inside, "ip", *words.split()], check=True)


class SpreadCluster(Cluster):
    roles = ("prefill", "decode")

    def __init__(self, model):
        flags = [*PEER_TIMEOUT, "--admin-key", secrets.token_hex()]
        super().__init__(model, flags)
        self.redis_url = self.redis_url.replace("127.0.0.1", REDIS)
        self.url = self.url.replace("127.0.0.1", GATEWAY)
        self._secret, self._subnets = secrets.token_hex(), 0

    def start(self, name, command, env=None):
        self._subnets += 1
        net, link = f"10.0.{self._subnets}", f"veth{self._subnets}"
        holder = super().start("namespace", ["unshare", "--net", "sleep", "infinity"])
        own = os.readlink("/proc/self/ns/net")
        wait_for(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != own)
        inside = ["nsenter", "--net", "--target", str(holder.pid)]
        ip(f"link add name {link} up type veth peer name eth0 netns {holder.pid}")
        ip(f"address add {net}.1/24 dev {link}")
        ip(f"address add {net}.2/24 dev eth0", inside)
        for words in ("link set lo up", "link set eth0 up", f"route add default via {net}.1"):
            ip(words, inside)
        if name != "redis":
            command = [*command, "--host", f"{net}.2"]
            env = env | {"BATON_CLUSTER_SECRET": self._secret}
        service = super().start(name, [*inside, *command], env)
        service.host = f"{net}.2"
        return service

    def start_redis(self, port):
        return self.start(
            "redis", [*redis_command(port), "--bind", REDIS, "--protected-mode", "no"]
        )


@contextlib.contextmanager
def dropping(*directions):
    """Packets from each pair's first services to its second ones vanish, with no error."""
    pairs = [(a, b) for senders, receivers in directions for a in senders for b in receivers]
    rules = {f"from {a.host} to {b.host} blackhole" for a, b in pairs if a is not b}
    for rule in rules:
        ip(f"rule add {rule}")
    yield
    for rule in rules:
        ip(f"rule del {rule}")


def apart(these, those):
    return dropping((these, those), (those, these))


def main(model):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this in a new namespace"
    ip("link set lo up")
    with open("/proc/sys/net/ipv4/ip_forward", "w") as forwarding:
        forwarding.write("1")
    with SpreadCluster(model) as cluster:
        replenish(cluster)
        prefill, decode = living(cluster, "prefill"), living(cluster, "decode")
        gateway, redis = [cluster.gateway], [cluster.redis]
        everyone = [*prefill, *decode, *gateway, *redis]

        def computed_by_decoders():
            return sum(worker.log().count("computing a prompt here") for worker in decode)

        def continued():
            return chaos.continued_jobs(cluster)

        def redis_missed():
            return cluster.gateway.log().count("Redis is unavailable")

        rng = random.Random(0)
        # With each partition, a count that shows that it was felt.
        for name, partition, felt in [
            ("a decode worker from all", apart(decode[:1], everyone), continued),
            ("a decode worker's answers", dropping((decode[1:], gateway)), continued),
            ("prefill from decode", apart(prefill, decode), computed_by_decoders),
            ("the gateway from decode", apart(gateway, decode), continued),
            ("Redis from all", apart(redis, everyone), redis_missed),
        ]:
            requests, before = chaos.mixed_requests(rng, 2 * chaos.CLIENTS), felt()
            actual = chaos.answers(cluster, requests, partition)
            chaos.assert_nothing_leaked(cluster)
            chaos.count_near_ties(model, requests, chaos.answers(cluster, requests), actual)
            print(f"cut {name}: felt {felt() - before} times", flush=True)
            assert felt() > before


if __name__ == "__main__":
    main(sys.argv[1])
