"""The cluster secret, from its flags to a whole cluster."""

import asyncio
import copy
import os
import random
import stat
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import zmq
from redis.connection import parse_url

from baton.kv_transfer.connectors import nixl as nixl_connector
from baton.kv_transfer.connectors.base import Options, UnavailableError
from baton.proto.codec import encode
from baton.proto.control import Cancel, Generate, Lend, Ping
from baton.proto.errors import SetupError
from baton.proto.secret import GuardedSocket, secret_in, secure_client
from baton.services.common.link import WorkerLink
from baton.services.common.settings import ClusterSettings
from tests.engine.support import random_prompt, request
from tests.kv_transfer.test_wire import ODD_VALUES, OTHER_SECRET, SECRET
from tests.services.worker.support import address_of, growth, pair, row_of, tokens_of
from tests.support.cluster import wait_for
from tests.support.oracle import greedy_tokens


def test_services_that_start_together_make_one_private_file(tmp_path):
    path = tmp_path / "secret"
    with ThreadPoolExecutor(8) as pool:
        (secret,) = set(pool.map(secret_in.__wrapped__, [path] * 8))
    assert ClusterSettings(cluster_secret_file=str(path)).secret() == secret
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert os.listdir(tmp_path) == ["secret"]
    assert secret_in(tmp_path / "another") != secret


def test_a_secret_reads_the_same_however_it_was_saved(tmp_path):
    (path := tmp_path / "secret").write_bytes(f"\ufeff{SECRET}\r\n\r\n".encode())
    assert ClusterSettings(cluster_secret_file=str(path)).secret() == SECRET
    assert ClusterSettings(cluster_secret=f"{SECRET}\n").secret() == SECRET
    both = ClusterSettings(cluster_secret=OTHER_SECRET, cluster_secret_file=str(path))
    assert both.secret() == OTHER_SECRET


def test_useless_secrets_are_refused(tmp_path):
    (tmp_path / "empty").touch()
    for fields, complaint in [
        ({"cluster_secret": "hunter2"}, "at least 16 characters"),
        ({"cluster_secret_file": str(tmp_path / "empty")}, "at least 16 characters"),
        ({"cluster_secret_file": str(tmp_path / "no" / "folder")}, "--cluster-secret-file"),
        ({"encrypt_kv": True, "insecure": True}, "--encrypt-kv needs"),
    ]:
        with pytest.raises(SetupError, match=complaint):
            ClusterSettings(**fields).secret()


def test_only_loopback_needs_no_explicit_secret():
    for host in ("127.0.0.1", "127.1.2.3", "::1", "localhost"):
        ClusterSettings().check_listening(host)
    for host in ("0.0.0.0", "::", "", "0", "192.0.2.7"):
        with pytest.raises(SetupError, match=r"BATON_CLUSTER_SECRET.*--insecure"):
            ClusterSettings().check_listening(host)
        ClusterSettings(insecure=True).check_listening(host)
        ClusterSettings(cluster_secret=SECRET).check_listening(host)


@pytest.mark.parametrize(
    ("address", "encrypt", "encrypted"),
    [
        ("tcp://10.0.0.2:7001", None, True),
        ("tcp://[fd00::2]:7001", None, True),
        ("tcp://host-b:7001", None, True),
        ("tcp://127.0.0.1:7001", None, False),
        ("tcp://[::1]:7001", None, False),
        ("tcp://127.0.0.1:7001", True, True),
        ("tcp://10.0.0.2:7001", False, False),
    ],
)
def test_which_data_sockets_are_encrypted(address, encrypt, encrypted):
    options = Options(address="tcp://127.0.0.1:7001", secret=SECRET, encrypt=encrypt)
    assert options.encryption_secret_for(address) == (SECRET if encrypted else None)


def test_nixl_over_tcp_leaves_the_host_only_when_told_to(monkeypatch):
    monkeypatch.setattr(nixl_connector, "rdma_ports", list)
    monkeypatch.setenv("UCX_NET_DEVICES", "eth0")
    remote = {"address": "tcp://192.0.2.7:7001", "secret": SECRET}
    for connector, why in (("auto", "no RDMA port is up"), ("nixl", "cannot encrypt")):
        with pytest.raises(UnavailableError, match=why):
            nixl_connector.choose_transport(Options(connector=connector, **remote))
    plain = Options(connector="nixl", encrypt=False, **remote)
    assert nixl_connector.choose_transport(plain) == ("TCP", "eth0")
    monkeypatch.setattr(nixl_connector, "rdma_ports", lambda: ["eth0"])
    assert nixl_connector.choose_transport(Options(**remote)) == ("RDMA", "eth0")


def test_a_password_file_completes_the_redis_url(tmp_path):
    (path := tmp_path / "password").write_bytes("\ufeffa@b/c#\r\n".encode())
    for url, password in (("redis://redis:6379", "a@b/c#"), ("redis://:own@redis:6379", "own")):
        settings = ClusterSettings(redis_url=url, redis_password_file=str(path))
        assert parse_url(settings.redis_url) == {
            "host": "redis",
            "port": 6379,
            "password": password,
        }
    path.write_text("\n")
    with pytest.raises(SetupError, match="is empty"):
        ClusterSettings(redis_password_file=str(path))


@pytest.fixture(scope="module")
def cluster(tiny_model):
    shared = ("--cluster-secret", SECRET)
    # It reaches loopback, but is to Baton a name like that of any other host.
    remote = ("--advertise-host", "127.1", "--kv-connector", "zmq")
    with pair(tiny_model, both_get=(*shared, *remote), gateway=shared) as cluster:
        yield cluster


def assert_hands_over(cluster, seed):
    prompt = random_prompt(40, seed)
    with growth(cluster, cluster.decode) as grown:
        assert tokens_of(cluster, prompt) == greedy_tokens(cluster.model, prompt, 16)
    assert grown["prefill_tokens"] == 0 < grown["kv_bytes_received"]


def test_a_cluster_with_a_secret_serves_and_never_logs_it(cluster):
    assert_hands_over(cluster, 1)
    assert "over zmq (encrypted TCP)" in cluster.prefill.log()
    assert not any(SECRET in service.log() for service in cluster.services)


def dropped(cluster):
    return row_of(cluster, cluster.decode)["dropped_frames"]


@pytest.mark.parametrize("secret", [None, OTHER_SECRET])
def test_strangers_are_not_heard_and_are_counted(cluster, secret):
    async def knock():
        link, heard, before = (
            WorkerLink(address_of(cluster.decode), 30, secret),
            [],
            dropped(cluster),
        )
        link.submit(Generate(job=1, **request([1, 2, 3])), heard.append)
        await asyncio.to_thread(wait_for, lambda: dropped(cluster) > before)
        assert (link.status, heard) == (None, [])
        link.close()

    with growth(cluster, cluster.decode) as grown:
        asyncio.run(knock())
    assert grown["generated_tokens"] == 0
    assert "same cluster secret" in cluster.decode.log()


def test_the_servers_public_key_is_not_enough(cluster):
    before = dropped(cluster)
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        secure_client(socket, SECRET)
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.connect(address_of(cluster.decode))
        socket.send(encode(Ping([])))
        wait_for(lambda: dropped(cluster) > before)
        assert not socket.poll(0)


def spoiled(rng, value):
    """`value`, with one part at any depth replaced."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value = copy.copy(value)
    value[key] = spoiled(rng, value[key])
    return value


def test_fuzzed_control_messages_bring_no_worker_down(cluster):
    rng, before, peer = random.Random(0), dropped(cluster), address_of(cluster.prefill)
    fields = request(random_prompt(40, 2), 3)
    fields["params"] = msgspec.structs.asdict(fields["params"])  # so that defaults are fuzzed too
    with zmq.Context() as context:
        context.linger, context.rcvtimeo = 0, 60_000
        with GuardedSocket(SECRET) as source, context.socket(zmq.DEALER) as socket:
            secure_client(socket, SECRET)
            socket.connect(address_of(cluster.decode))
            # The worker tells a source where its own pool is, which makes a true destination.
            address = f"tcp://127.0.0.1:{source.bind_to_random_port('tcp://127.0.0.1')}"
            socket.send(encode(Generate(job=1, source=address, **fields)))
            fetch = {}
            while "destination" not in fetch:
                assert source.poll(60_000)
                fetch = msgspec.msgpack.decode(source.recv_multipart()[1][1:])
            for job in range(2, 1000):
                message = rng.choice(
                    [
                        Generate(job=job, **fields | {"output": [5]}),
                        Generate(job=job, **fields | {"choices": (0, 1)}, source=peer),
                        Generate(job=job, **fields, prefix_from=peer),
                        Generate(job=job, **fields, destination=fetch["destination"]),
                        Lend(job, fields["prompt"], fetch["destination"]),
                        Cancel(job - 1, 0),
                    ]
                )
                frame = encode(message)
                content = spoiled(rng, msgspec.msgpack.decode(frame[1:]))
                socket.send(frame[:1] + msgspec.msgpack.encode(content))
            wait_for(lambda: dropped(cluster) > before + 300, describe=cluster.logs)
            cluster.wait_idle(60)
    assert_hands_over(cluster, 3)
