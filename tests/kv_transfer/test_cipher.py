"""The encryption of a data socket's messages."""

import pytest

from baton.kv_transfer.cipher import KeyExchange
from baton.kv_transfer.connectors.base import PIECES_IN_FLIGHT
from baton.proto.kv import KeyShare

SECRET = "the secret of this cluster"
HEADER, PAYLOAD = b"the header of a chunk", b"the KV of some tokens"


def connection(receivers_secret=SECRET):
    sender, receiver = KeyExchange(SECRET), KeyExchange(receivers_secret)
    return (
        sender.finish(receiver.share, is_sender=True),
        receiver.finish(sender.share, is_sender=False),
    )


def encrypted(cipher, *frames):
    return [bytes(frame) for frame in cipher.encrypt(*frames)]


def decrypted(cipher, frames):
    header, payload = cipher.decrypt(frames[0], frames[1:], memoryview(bytearray(64)))
    return [header, *map(bytes, payload)]


def assert_refused(cipher, frames):
    with pytest.raises(ValueError):  # noqa: PT011 (any is counted and dropped)
        decrypted(cipher, frames)


def test_equal_messages_never_look_alike():
    seen = []
    for sender, receiver in (connection(), connection()):
        for source, target in [(sender, receiver), (receiver, sender)] * 3:
            frames = encrypted(source, PAYLOAD, PAYLOAD)
            assert decrypted(target, frames) == [PAYLOAD, PAYLOAD]
            seen += [frame[: len(PAYLOAD)] for frame in frames]  # without the tags
    assert len({PAYLOAD, *seen}) == 1 + len(seen)


def test_every_changed_byte_and_every_other_length_is_refused():
    sender, receiver = connection()
    frames = encrypted(sender, HEADER, PAYLOAD)
    for index, frame in enumerate(frames):
        for at in range(len(frame)):
            flipped = frame[:at] + bytes([frame[at] ^ 1]) + frame[at + 1 :]
            for changed in (flipped, frame[:at], frame + bytes(4 * at + 1)):
                assert_refused(receiver, [*frames[:index], changed, *frames[index + 1 :]])
    assert decrypted(receiver, frames) == [HEADER, PAYLOAD]


def test_a_message_decrypts_only_once_and_in_its_place():
    sender, receiver = connection()
    first, second = (encrypted(sender, HEADER, PAYLOAD) for _ in range(2))
    for frames in (second, first[:1], first[::-1], [first[0], second[1]], [*first, first[1]]):
        assert_refused(receiver, frames)
    assert_refused(sender, first)
    assert_refused(connection()[1], first)
    assert decrypted(receiver, first) == [HEADER, PAYLOAD]
    assert_refused(receiver, first)
    assert decrypted(receiver, second) == [HEADER, PAYLOAD]


def test_the_exchange_is_useless_without_the_secret():
    sender, receiver = connection("the secret of another cluster")
    assert_refused(receiver, encrypted(sender, HEADER))
    assert_refused(sender, encrypted(receiver, HEADER))


@pytest.mark.parametrize("public", [b"", bytes(32), bytes(33)])
def test_a_share_that_is_no_key_is_refused(public):
    with pytest.raises(ValueError):  # noqa: PT011 (the library's words)
        KeyExchange(SECRET).finish(KeyShare(public), is_sender=False)


def test_payloads_in_flight_do_not_overwrite_each_other():
    sender, receiver = connection()
    for size in (8, 40, 3):
        payloads = [bytes([number]) * size for number in range(PIECES_IN_FLIGHT)]
        in_flight = [sender.encrypt(HEADER, payload) for payload in payloads]
        assert [decrypted(receiver, frames)[1] for frames in in_flight] == payloads
