"""Worker descriptions, and a worker whose every answer is given by the test."""

import asyncio
import inspect
import time

from baton.proto.codec import PROTOCOL_VERSION, Decoder, encode
from baton.proto.control import (
    Cancel,
    Drain,
    Ended,
    Load,
    Output,
    Ping,
    Recall,
    Report,
    SetRole,
    Status,
    ToWorker,
)
from baton.proto.directory import WorkerInfo
from baton.proto.hashing import chain_hashes, chain_root
from baton.proto.sampling import SamplingParams
from baton.services.directory import Publisher
from tests.support.secret import worker_socket


def worker_info(name, role="both", **fields):
    defaults = {
        "address": "tcp://127.0.0.1:1",
        "pid": 1,
        "protocol": PROTOCOL_VERSION,
        "model": "tiny",
        "config_digest": "config",
        "fingerprint": "weights",
        "vocab_size": 1000,
        "max_model_len": 10_000,
        "block_size": 16,
    }
    return WorkerInfo(id=name, role=role, **defaults | fields)


def chain(tokens, fingerprint="weights", salt=""):
    return chain_hashes(
        chain_root(fingerprint, SamplingParams(max_tokens=1, cache_salt=salt).scope), list(tokens)
    )


async def eventually(read, expected=True, seconds=15):
    deadline = time.monotonic() + seconds
    while True:
        value = read()
        value = await value if inspect.isawaitable(value) else value
        if value == expected or time.monotonic() > deadline:
            assert value == expected
            return
        await asyncio.sleep(0.01)


class Puppet:
    """Speaks the control protocol on a real socket. It answers pings, and nothing else unasked."""

    def __init__(
        self, redis_url, name, role, address="tcp://127.0.0.1:*", load=None, capacity=None, **fields
    ):
        self._socket = worker_socket()
        self._socket.linger = 0
        self._socket.bind(address)
        self.info = worker_info(name, role, address=self._socket.last_endpoint.decode(), **fields)
        self.publisher = Publisher(redis_url, self.info)
        self.load = load or Load(blocks_total=10_000)
        self.state, self.role = "ready", role
        self.mute = False
        self.refusal = None  # an error kind with which to end every new job
        self.requests, self.cancels, self.recalls = [], [], []
        self._capacity = capacity or {}  # fields of its status
        self.clients = {}  # of the jobs that it holds
        self._taken = 0

    async def __aenter__(self):
        self._task = asyncio.create_task(self._serve())
        await self.publisher.__aenter__()
        return self

    async def __aexit__(self, *exception):
        self.close_socket()
        await self.publisher.__aexit__(*exception)

    def close_socket(self):
        self._task.cancel()
        self._socket.close()

    async def next_request(self):
        await eventually(lambda: len(self.requests) > self._taken)
        self._taken += 1
        return self.requests[self._taken - 1]

    async def emit(self, request, position, tokens, choice=0, **fields):
        report = Report(outputs=[Output(request.job, choice, position, tokens, **fields)])
        await self._socket.send_multipart([self.clients[request.job], encode(report)])

    async def end(self, request, error=None):
        report = Report(ended=[Ended(request.job, error, f"{self.info.id} says {error}")])
        await self._socket.send_multipart([self.clients.pop(request.job), encode(report)])

    async def _serve(self):
        decoder = Decoder(ToWorker)
        while True:
            client, frame = await self._socket.recv_multipart()
            message = decoder.decode(frame)
            if isinstance(message, Ping):
                unknown = [job for job in message.jobs if job not in self.clients]
                status = Status(
                    self.info.id, self.state, self.load, unknown, self.role, **self._capacity
                )
                if not self.mute:
                    await self._socket.send_multipart([client, encode(status)])
            elif isinstance(message, Cancel):
                self.cancels.append(message)
            elif isinstance(message, Recall):
                self.recalls.append(message.job)
            elif isinstance(message, Drain):
                self.state = "draining"
            elif isinstance(message, SetRole):
                self.role = message.role
            else:
                self.requests.append(message)
                self.clients[message.job] = client
                if self.refusal:
                    await self.end(message, self.refusal)
