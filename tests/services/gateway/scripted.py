"""A stand-in for a worker, for text that no small model can be made to write and for load."""

import asyncio
import struct
from collections import defaultdict

from baton.models.loading.hub import fetch_checkpoint
from baton.proto.codec import Decoder, encode
from baton.proto.control import (
    AdminJob,
    Cancel,
    Ended,
    Load,
    Output,
    Ping,
    Report,
    SetRole,
    Status,
    ToWorker,
)
from baton.proto.sampling import Logprob
from baton.services.directory import Publisher
from tests.services.router.support import worker_info
from tests.support.secret import worker_socket

CERTAIN = Logprob(0.0, [], [])


class ScriptedWorker:
    """Joins a cluster and answers every job with `script`, over the real control protocol.

    A script that ends in `eos` finishes there. Any other leaves the job open, and silent.
    """

    def __init__(self, cluster, eos, **info):
        self.load = Load(blocks_total=100_000)
        self.role = "both"
        self._cluster, self._eos, self._info = cluster, eos, info
        self._jobs = {}  # job -> (client, request, position by open choice)
        self.reset()

    def reset(self):
        self.script = [self._eos]
        self.burst = 1  # tokens of a choice in one step
        self.step_seconds = 0.0
        self.refusal = None  # an error kind with which to end every job
        self.state = [3.0, 0.0, -4.0]  # of which embeddings are made
        self.complaint = ""  # about any adapter that it is asked to load
        self.requests, self.admin_jobs = [], []

    @property
    def open_jobs(self):
        return len(self._jobs)

    async def __aenter__(self):
        self._socket = worker_socket()
        self._socket.linger = 0
        self._socket.bind("tcp://127.0.0.1:*")
        info = worker_info(
            "scripted",
            address=self._socket.last_endpoint.decode(),
            config_digest=fetch_checkpoint(self._cluster.model, weights=False).config_digest,
            **self._info,
        )
        self._publisher = await Publisher(self._cluster.redis_url, info).__aenter__()
        self._arrival = asyncio.Event()
        self._tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._run())]
        return self

    async def __aexit__(self, *exception):
        for task in self._tasks:
            task.cancel()
        self._socket.close()
        await self._publisher.__aexit__(*exception)

    async def _listen(self):
        decoder = Decoder(ToWorker)
        while True:
            client, frame = await self._socket.recv_multipart()
            match message := decoder.decode(frame):
                case Ping(jobs):
                    unknown = [job for job in jobs if job not in self._jobs]
                    status = Status("scripted", "ready", self.load, unknown, self.role, adapters=[])
                    await self._socket.send_multipart([client, encode(status)])
                case AdminJob(job, command, adapter):
                    self.admin_jobs.append((command, adapter))
                    ended = Ended(job, "invalid" if self.complaint else None, self.complaint)
                    await self._socket.send_multipart([client, encode(Report(ended=[ended]))])
                case SetRole(role):
                    self.role = role
                case Cancel(job, None):
                    self._jobs.pop(job, None)
                case Cancel(job, choice):
                    if job in self._jobs:
                        self._jobs[job][2].pop(choice, None)
                case _:
                    self.requests.append(message)
                    positions = dict.fromkeys(message.choices, len(message.output))
                    self._jobs[message.job] = (client, message, positions)
                    self._arrival.set()

    async def _run(self):
        clock = asyncio.get_running_loop().time
        while True:
            await self._arrival.wait()
            due = clock()
            while self._jobs:
                reports = defaultdict(Report)
                for client, request, positions in list(self._jobs.values()):
                    self._step(request, positions, reports[client])
                for client, report in reports.items():
                    await self._socket.send_multipart([client, encode(report)])
                due += self.step_seconds
                await asyncio.sleep(max(due - clock(), 0.001) if self._jobs else 0)
            self._arrival.clear()

    def _step(self, request, positions, report):
        limit = request.params.max_tokens
        for choice, position in [] if self.refusal else list(positions.items()):
            if tokens := self.script[position : min(position + self.burst, limit)]:
                positions[choice] = end = position + len(tokens)
                finish = "stop" if tokens[-1] == self._eos else "length" if end == limit else None
                scores = None if request.params.logprobs is None else [CERTAIN] * len(tokens)
                report.outputs.append(Output(request.job, choice, position, tokens, finish, scores))
                if (count := request.params.prompt_logprobs) is not None and not position + choice:
                    row = Logprob(-1.5, list(range(count)), [-2.5] * count)
                    report.outputs[-1].prompt_logprobs = [row] * (len(request.prompt) - 1)
                if request.params.embed:
                    report.outputs[-1].embedding = struct.pack(f"<{len(self.state)}f", *self.state)
                if finish:
                    del positions[choice]
        if self.refusal or not positions:
            report.ended.append(Ended(request.job, self.refusal, "as scripted"))
            del self._jobs[request.job]
