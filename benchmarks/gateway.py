"""What one gateway process can carry: `python -m benchmarks.gateway`.

The gateway, its tokenizer, Redis and the sockets are real. The worker is a stand-in that recites
a text at a set pace, and shares this process with the clients.
"""

import argparse
import asyncio
import itertools
import json
import statistics
import time
from pathlib import Path

import psutil
import uvloop
from tokenizers import Tokenizer

from baton.models.loading.hub import fetch_checkpoint
from tests.services.gateway.scripted import ScriptedWorker
from tests.support.checkpoints import SMOL_135M
from tests.support.cluster import Cluster, wait_for

TEXT = (Path(__file__).parents[1] / "LICENSE").read_text()
HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


class Client(asyncio.Protocol):
    """Sends chats on one connection and notes when events arrive. It parses next to nothing."""

    def connection_made(self, transport):
        self.transport = transport

    async def chat(self, content, tokens):
        messages = [{"role": "user", "content": content}]
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        body = json.dumps({"messages": messages, "max_tokens": tokens, **stream}).encode()
        self.arrivals, self.tail, self.chunks = [], b"", 0
        self.done = asyncio.get_running_loop().create_future()
        self.sent = time.perf_counter()
        self.transport.write(HEAD % len(body) + body)
        await asyncio.wait_for(self.done, 300)
        assert b'"completion_tokens":%d,' % tokens in self.tail, self.tail

    def data_received(self, data):
        self.arrivals.append(time.perf_counter())
        self.chunks += data.count(b'"content":')
        self.tail = (self.tail + data)[-300:]
        if self.tail.endswith(b"\r\n0\r\n\r\n") or data.startswith((b"HTTP/1.1 4", b"HTTP/1.1 5")):
            self.done.set_result(None)


async def connect(cluster):
    port = int(cluster.url.rpartition(":")[2])
    return (await asyncio.get_running_loop().create_connection(Client, "127.0.0.1", port))[1]


async def first_token_times(client, content, count):
    times = []
    for _ in range(count):
        await client.chat(content, 1)
        times.append(client.arrivals[0] - client.sent)
    return times


async def measure(cluster, streams, rate, tokens):
    folder = fetch_checkpoint(cluster.model, weights=False).folder
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = tokenizer.encode(TEXT * 5).ids
    limits = {"vocab_size": tokenizer.get_vocab_size(), "max_model_len": 16384}
    async with ScriptedWorker(cluster, eos=None, **limits) as worker:
        worker.script = ids
        await asyncio.to_thread(wait_for, lambda: cluster.http.get("/ready").is_success)
        clients = [await connect(cluster) for _ in range(streams)]
        for length in (32, 1024, 8192):
            times = await first_token_times(clients[0], tokenizer.decode(ids[:length]), 100)
            median = statistics.median(times) * 1e3
            print(f"first token, idle, {length} prompt tokens: {median:.2f} ms")

        worker.step_seconds = streams / rate
        gateway = psutil.Process(cluster.gateway.pid)
        start, cpu_start = time.perf_counter(), sum(gateway.cpu_times()[:2])
        await asyncio.gather(*(client.chat("Recite.", tokens) for client in clients))
        seconds, cpu = time.perf_counter() - start, sum(gateway.cpu_times()[:2]) - cpu_start

    total = streams * tokens
    firsts = [client.arrivals[0] - client.sent for client in clients]
    gaps = [b - a for client in clients for a, b in itertools.pairwise(client.arrivals)]
    print(f"{streams} streams, {rate} tokens/s offered: {total / seconds:.0f} tokens/s delivered")
    print(f"gateway CPU: {cpu / seconds:.0%} of a core, {cpu / total * 1e6:.1f} µs a token")
    print(f"chunks of text: {sum(client.chunks for client in clients) / seconds:.0f} a second")
    print(f"between reads: 99th percentile {statistics.quantiles(gaps, n=100)[-1] * 1e3:.0f} ms")
    print(f"first token, all arriving at once: median {statistics.median(firsts) * 1e3:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=500)
    parser.add_argument("--rate", type=int, default=25_000, help="tokens a second, in all")
    parser.add_argument("--tokens", type=int, default=500, help="of each stream")
    with Cluster(SMOL_135M) as cluster:
        uvloop.run(measure(cluster, **vars(parser.parse_args())))
