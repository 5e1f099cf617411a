"""Mixed requests that must come out the same whatever is done to the cluster meanwhile."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import torch

from baton.kernels.sampling.noise import gumbel
from tests.models.towers import support as towers
from tests.support.checkpoints import CONTEXT
from tests.support.cluster import START_SECONDS
from tests.support.oracle import reference_logits

NEAR_TIE = 1e-4
CLIENTS = 25
# No answer is long enough to end it. The byte tokenizer numbers these characters from "!" on.
GRAMMAR = {"regex": "([a-m][0-9]){200}"}
ALLOWED = [[ord(c) - ord("!") for c in each] for each in ("abcdefghijklm", "0123456789")]


def mixed_requests(rng, count):
    prefixes = [rng.choices(range(256), k=length) for length in (0, 0, 48, 100, 200)]
    requests = []
    for _ in range(count):
        prompt = rng.choice(prefixes) + rng.choices(range(256), k=rng.randint(1, 100))
        request = {
            "prompt": prompt,
            "max_tokens": min(rng.choice([1, 20, 100, 200, 300]), CONTEXT - len(prompt)),
            "temperature": rng.choice([0, 1]),
            "seed": rng.randrange(2**31),
            "n": rng.choice([1, 1, 1, 3]),
            "frequency_penalty": rng.choice([0, 0, 0.5]),
            "logprobs": rng.choice([None, None, 1]),
            "structured_outputs": rng.choice([None, None, None, None, GRAMMAR]),
            "priority": rng.choice([0, 0, 0, -1]),
            "stream": rng.random() < 0.8,
        }
        request["ignore_eos"] = not request["structured_outputs"]
        requests.append(request | {"return_token_ids": True})
    return requests


def with_pictures(rng, request):
    """The request as a chat. Some of its pictures are in many chats, and most in only one."""
    seeds = [rng.choice([0, 1, rng.randrange(10**6)]) for _ in range(rng.choice([0, 1, 1, 3]))]
    words = [f"{rng.randrange(10)} " * rng.randint(1, 20) for _ in range(len(seeds) + 1)]
    parts = [words[0]]
    for seed, text in zip(seeds, words[1:], strict=True):
        parts += [towers.picture(seed, 24 + seed % 5 * 8), text]
    fields = {name: value for name, value in request.items() if name not in ("prompt", "logprobs")}
    return fields | {"turns": [parts]}


def _lines(reply):
    """httpx's own also end at characters such as U+0085, which a random model writes."""
    pending = ""
    for text in reply.iter_text():
        *lines, pending = (pending + text).split("\n")
        yield from lines
    yield pending


def _events(cluster, path, body):
    """An answer's events. If its gateway is killed, a stream is resumed and any other repeated."""
    last = "0"
    while True:
        gateway, headers = cluster.gateway, {"Last-Event-ID": last}
        try:
            with cluster.http.stream("POST", path, json=body, headers=headers) as reply:
                assert reply.status_code == 200, reply.read()
                event_id = last
                for line in _lines(reply):
                    if line.startswith("id: "):
                        event_id = line[4:]
                    elif (data := line.removeprefix("data: ")).startswith("{"):
                        last = event_id
                        yield json.loads(data)
            return
        except httpx.TransportError:
            assert not gateway.expected
            cluster.resumed_streams += last != "0"
            assert cluster.has_gateway.wait(START_SECONDS)


def answers(cluster, requests, fault=None):
    """Each request's (tokens, text) by choice. `fault` is entered once some tokens have come."""
    flowing = threading.Event()

    def answer(request):
        choices = [([], []) for _ in range(request["n"])]
        path, body = "/v1/completions", dict(request)
        if turns := body.pop("turns", None):
            path, body["messages"] = "/v1/chat/completions", towers.openai_messages(turns)
        for event in _events(cluster, path, body):
            assert "error" not in event, event
            for choice in event["choices"]:
                choices[choice["index"]][0].extend(choice.get("token_ids") or ())
                said = choice.get("delta") or choice.get("message") or {}
                choices[choice["index"]][1].append(choice.get("text") or said.get("content") or "")
            if len(choices[0][0]) >= 5:
                flowing.set()
        return [(tokens, "".join(texts)) for tokens, texts in choices]

    with ThreadPoolExecutor(CLIENTS) as pool:
        results = pool.map(answer, requests)
        flowing.wait(30)
        with fault or contextlib.nullcontext():
            return list(results)


def count_near_ties(model, requests, expected, actual):
    """Fails unless each answer is as expected, or parts from it where rounding could decide."""
    ties = 0
    for request, *both in zip(requests, expected, actual, strict=True):
        for choice, ((wanted, wanted_text), (got, text)) in enumerate(zip(*both, strict=True)):
            assert len(got) == len(wanted) == request["max_tokens"]
            if got == wanted:
                assert text == wanted_text
                continue
            at = next(n for n in range(len(got)) if got[n] != wanted[n])
            scores = next_scores(model, request, choice, got[:at])
            behind = scores.max() - scores[[got[at], wanted[at]]].min()
            assert behind < NEAR_TIE, f"choice {choice} differs at token {at}: {request}"
            ties += 1
    return ties


def next_scores(model, request, choice, output):
    """The next token is the one with the highest of these."""
    if "turns" in request:
        logits = towers.reference_logits(Path(model), request["turns"], output)
    else:
        logits = reference_logits(model, request["prompt"] + output)
    position, size = logits.shape
    times = torch.bincount(torch.tensor(output, dtype=torch.long), minlength=size)
    scores = logits[-1] - request["frequency_penalty"] * times
    if request["structured_outputs"]:
        allowed = torch.tensor(ALLOWED[len(output) % 2])
        scores[~torch.isin(torch.arange(size), allowed)] = -torch.inf
    if not request["temperature"]:
        return scores
    key = torch.tensor([[request["seed"]], [0], [choice], [position]], dtype=torch.int32)
    return scores / request["temperature"] + gumbel(*key, size)[0]


def assert_nothing_leaked(cluster):
    cluster.wait_ready()
    rows = cluster.wait_idle()
    assert not any(row["blocks_quarantined"] for row in rows if row["state"] == "ready"), rows
    for service in cluster.services:
        assert "Traceback" not in service.log(), service.log()


def continued_jobs(cluster):
    logs = (each.log() for each in cluster.services if each.name == "gateway")
    return sum(log.count("lost a job") for log in logs)


def migrations(cluster):
    lines = cluster.http.get("/metrics").text.splitlines()
    (line,) = (each for each in lines if each.startswith("baton:migrations_total"))
    return cluster.earlier_migrations + round(float(line.split()[-1]))
