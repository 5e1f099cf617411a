"""A port faces frames that no honest peer would send."""

import contextlib
import random
import threading
from types import SimpleNamespace

import msgspec
import pytest
import zmq

from baton.proto.codec import Decoder, encode
from baton.proto.kv import Ask, Chunk, Done, Endpoint, Grant, Hello, Offers, Part, Stored, ToSender
from baton.proto.ranks import Arrived, Dropped, Forget, Released
from baton.proto.secret import secure_client, signed_name
from tests.kv_transfer.ranks import (
    BLOCKS,
    KV,
    SECONDS,
    Setup,
    changed_blocks,
    eventually,
    hand_over,
)

TABLE = list(range(1, BLOCKS + 1))
JOB, TOKENS, TOKEN_BYTES = 7, range(16, 64), 3 * 2 * 2 * 8 * 4
SECRET, OTHER_SECRET = "the secret of this cluster", "the secret of another cluster"
ODD_VALUES = [None, True, -1, 0, 1, 2, 15, 16, 17, 64, 65, 2**31 - 1, 2**31, 2**64 - 1, 0.5]
ODD_VALUES += ["", "zmq", "shm", "Ask", b"\xff", [], [0, 0], [1, 0], [0, 3], [0, 2**31 - 1], {}]

replies = Decoder(ToSender)
ALL = Part((0, KV.layers), (0, KV.heads))


@pytest.fixture
def setup():
    return Setup(connector="auto")


@pytest.fixture
def context():
    with zmq.Context() as context:
        context.linger, context.rcvtimeo, context.sndtimeo = 0, 1000 * SECONDS, 1000 * SECONDS
        yield context
        context.destroy()


def dial(context, side, name=None):
    socket = context.socket(zmq.DEALER)
    if name:
        socket.routing_id = name
    socket.connect(side.endpoints[0].address)
    return socket


def answers(socket):
    """Those to all that was sent so far."""
    socket.send(encode(Hello()))
    seen = []
    frames = filter(None, iter(socket.recv, None))  # an empty frame is only a liveness probe
    while not isinstance(reply := replies.decode(next(frames)), Offers):
        seen.append(reply)
    return seen


def with_an_odd_field(rng, fields):
    return msgspec.msgpack.encode(fields | {rng.choice(list(fields)): rng.choice(ODD_VALUES)})


def mutated(rng, frame):
    frame, at = bytearray(frame), rng.randrange(len(frame))
    match rng.randrange(6):
        case 0:
            frame[at] = rng.randrange(256)
        case 1:
            frame[at:] = rng.randbytes(rng.randrange(3))
        case 2:
            frame[at:at] = rng.choice(
                [b"\x91" * 5000, b"\xdd\xff\xff\xff\xff", b"\xc1", b"\xd9\x01\xff"]
            )
        case _:
            frame[1:] = with_an_odd_field(rng, msgspec.msgpack.decode(frame[1:]))
    return bytes(frame)


def test_fuzzed_frames_neither_stop_a_receiver_nor_leave_their_blocks(sides, context):
    rng, receiver = random.Random(0), sides.start()
    socket, before = dial(context, receiver), receiver.contents()
    for job in range(100, 160):
        receiver.expect(job, TABLE, TOKENS)
        for start in [16] * 7 + [32] * 7 + [48] * 7:
            connector = rng.choice(["zmq", "zmq", "shm"])
            payload = rng.randbytes(16 * TOKEN_BYTES + rng.choice([0, 0, 0, -1, 4]))
            for message, *more in (
                [Ask(job, start, 64, connector, False)],
                [Chunk(0, ALL, start, start + 16), *[payload] * rng.choice([1, 1, 1, 0, 2])],
                [Done()],
            ):
                frame = encode(message)
                socket.send_multipart([mutated(rng, frame) if rng.random() < 0.4 else frame, *more])
        socket.send(encode(Done()))
        answers(socket)
        receiver.tell(Forget(job))
        receiver.first.wait(Released, job=job, unsafe=[])
    assert len(receiver.first.seen(Dropped)) > 1000
    assert changed_blocks(before, receiver.contents()) == {2, 3, 4}
    hand_over(sides.start(), receiver)


def test_data_is_taken_only_as_granted(sides, context):
    receiver = sides.start()
    receiver.expect(JOB, TABLE, TOKENS)
    granted, other, before = dial(context, receiver), dial(context, receiver), receiver.contents()
    granted.send(encode(Ask(JOB, 16, 48, "zmq", False)))
    assert answers(granted) == [Grant([2, 3])]
    refused = [
        (other, Chunk(0, ALL, 16, 32), 16),
        (granted, Chunk(0, ALL, 16, 49), 33),
        (granted, Chunk(0, ALL, 32, 48), 16),
        (granted, Chunk(0, ALL._replace(heads=(1, 3)), 16, 32), 16),
        (granted, Chunk(0, ALL._replace(layers=(1, 4)), 16, 32), 16),
        (granted, Chunk(1, ALL, 16, 32), 16),
        (granted, Chunk(0, ALL, 16, 32), 15),
    ]
    for socket, chunk, tokens in refused:
        socket.send_multipart([encode(chunk), bytes(tokens * TOKEN_BYTES)])
        assert answers(socket) == []
    eventually(lambda: len(receiver.first.seen(Dropped)) == len(refused))
    assert not changed_blocks(before, receiver.contents())

    granted.send_multipart([encode(Chunk(0, ALL, 16, 32)), bytes(16 * TOKEN_BYTES)])
    granted.send(encode(Ask(JOB, 16, 48, "zmq", False)))  # for what has arrived
    assert answers(granted) == [Stored(True), Grant(None)]
    assert changed_blocks(before, receiver.contents()) == {2}


def test_a_sender_survives_fuzzed_answers(sides, context):
    rng, sender, real = random.Random(0), sides.start(timeout=1), sides.start(connector="zmq")
    socket, before = dial(context, real), sender.contents()
    socket.send(encode(Hello()))
    offers, errors = socket.recv(), []
    for job in range(100, 200):
        with context.socket(zmq.ROUTER) as fake:
            address = f"tcp://127.0.0.1:{fake.bind_to_random_port('tcp://127.0.0.1')}"
            there = SimpleNamespace(endpoints=(Endpoint(address, real.endpoints[0].parts),))
            sender.send(job, TABLE, range(20), there)
            name, _ = fake.recv_multipart()
            script, spoiled = (
                [offers, encode(Grant([1, 2])), encode(Stored(True))],
                rng.randrange(2),
            )
            script[spoiled] = mutated(rng, script[spoiled])
            for frame in script:
                fake.send_multipart([name, frame])
            errors += sender.errors(job, 20)
    assert len(errors) > 50
    assert not changed_blocks(before, sender.contents())
    hand_over(sender, real)


def test_without_the_secret_a_peer_is_offered_and_granted_nothing(sides, context):
    receiver = sides.start(secret=SECRET)
    receiver.expect(JOB, TABLE, TOKENS)
    address = receiver.endpoints[0].address
    names = [None, signed_name(OTHER_SECRET, address), signed_name(SECRET, "tcp://127.0.0.1:1")]
    strangers = [dial(context, receiver, name) for name in names]
    for socket in strangers:
        socket.send(encode(Hello()))
        socket.send(encode(Ask(JOB, 16, 48, "zmq", False)))
    eventually(lambda: len(receiver.first.seen(Dropped)) == 2 * len(strangers))
    assert answers(dial(context, receiver, signed_name(SECRET, address))) == []
    assert not any(socket.poll(0) for socket in strangers)


@pytest.mark.parametrize(
    ("own", "other"),
    [
        ({"secret": OTHER_SECRET, "timeout": 1}, {"secret": SECRET}),
        ({"secret": OTHER_SECRET, "encrypt": True}, {"secret": SECRET, "encrypt": True}),
        ({"secret": SECRET}, {"secret": SECRET, "encrypt": True}),
        ({"secret": SECRET, "encrypt": True}, {"secret": SECRET}),
    ],
)
def test_a_sender_with_other_secrets_is_told_so(sides, own, other):
    sender, receiver = sides.start(**own), sides.start(**other)
    receiver.expect(JOB, TABLE, TOKENS)
    sender.send(JOB, TABLE, TOKENS, receiver)
    assert "same cluster secret" in sender.errors(JOB, TOKENS.stop)[0]
    receiver.first.wait(Dropped)
    assert receiver.first.seen(Arrived, job=JOB)[-1].end == TOKENS.start


@contextlib.contextmanager
def relayed(context, receiver, change):
    """Stands between one sender and an encrypted receiver, and yields a side to send to.

    `change` turns each message to the receiver into a list of messages. Also yields all frames.
    """
    front, back, seen = context.socket(zmq.ROUTER), context.socket(zmq.DEALER), []
    front.plain_server, ended = True, threading.Event()
    address = f"tcp://127.0.0.1:{front.bind_to_random_port('tcp://127.0.0.1')}"
    (endpoint,) = receiver.endpoints
    back.routing_id = signed_name(SECRET, endpoint.address)
    secure_client(back, SECRET, "password")
    back.connect(endpoint.address)
    gate = context.socket(zmq.REP)
    gate.bind("inproc://zeromq.zap.01")

    def relay():
        while not ended.is_set():
            ready, _, _ = zmq.select([gate, front, back], [], [], 0.05)
            if gate in ready:
                gate.send_multipart([*gate.recv_multipart()[:2], b"200", b"", b"", b""])
            if front in ready:
                name, *frames = front.recv_multipart()
                seen.extend(frames)
                for message in change(frames):
                    back.send_multipart(message)
            if back in ready:
                seen.append(back.recv())
                front.send_multipart([name, seen[-1]])

    thread = threading.Thread(target=relay)
    thread.start()
    try:
        yield SimpleNamespace(endpoints=(Endpoint(address, endpoint.parts),)), seen
    finally:
        ended.set()
        thread.join()


def test_an_encrypted_transfer_shows_nothing_and_ignores_replays(sides, context):
    sender, receiver = (sides.start(connector="zmq", secret=SECRET, encrypt=True) for _ in "12")
    receiver.expect(JOB, TABLE, TOKENS)
    with relayed(context, receiver, lambda frames: [frames, frames]) as (there, seen):
        sender.send(JOB, TABLE, TOKENS, there)
        assert not sender.errors(JOB, TOKENS.stop)
    receiver.first.wait(Arrived, job=JOB, end=TOKENS.stop)
    eventually(lambda: len(receiver.first.seen(Dropped)) == 4)  # KeyShare, Hello, Ask and Chunk
    one_head = sender.contents()[0][0][0, 0, TABLE[1], 0, 0].tobytes()
    assert one_head in receiver.contents()[0][0].tobytes()
    wire = b"".join(seen)
    assert len(wire) > len(TOKENS) * TOKEN_BYTES
    assert not any(plain in wire for plain in (one_head, b"Offers", b"Grant", b"Chunk"))


def test_a_changed_payload_never_reaches_the_pool(sides, context):
    def change(frames):
        return [[frames[0], *(bytes([each[0] ^ 1]) + each[1:] for each in frames[1:])]]

    flags = {"connector": "zmq", "secret": SECRET, "encrypt": True}
    sender, receiver = sides.start(**flags, timeout=2), sides.start(**flags)
    receiver.expect(JOB, TABLE, TOKENS)
    before = receiver.contents()
    with relayed(context, receiver, change) as (there, seen):
        sender.send(JOB, TABLE, TOKENS, there)
        assert sender.errors(JOB, TOKENS.stop)
    assert max(map(len, seen)) > len(TOKENS) * TOKEN_BYTES
    receiver.first.wait(Dropped)
    assert not changed_blocks(before, receiver.contents())
    receiver.tell(Forget(JOB))
    hand_over(sender, receiver)


def test_a_new_sender_leaves_the_keys_of_an_idle_one_alone(sides):
    first, second, receiver = (
        sides.start(connector="zmq", secret=SECRET, encrypt=True) for _ in range(3)
    )
    for job, sender in enumerate((first, second, first), JOB):
        receiver.expect(job, TABLE, TOKENS)
        sender.send(job, TABLE, TOKENS, receiver)
        assert not sender.errors(job, TOKENS.stop)
    assert not receiver.first.seen(Dropped)
