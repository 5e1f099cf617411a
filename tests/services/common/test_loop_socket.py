import asyncio

import pytest
import zmq

from baton.services.common.loop_socket import LoopSocket
from tests.services.router.support import eventually

pytestmark = pytest.mark.anyio


async def test_it_reads_on_after_a_message_has_raised():
    seen, errors = [], []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))

    def receive(frames):
        seen.append(frames)
        if len(seen) == 1:
            raise RuntimeError

    context = zmq.Context.instance()
    with context.socket(zmq.DEALER) as sender:
        socket = context.socket(zmq.DEALER)
        sender.connect(f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}")
        reader = LoopSocket(socket, receive)
        sender.send(b"one")
        await eventually(lambda: len(errors), 1)
        sender.send_multipart([b"two", b"frames"])
        await eventually(lambda: seen, [[b"one"], [b"two", b"frames"]])
        reader.close()
