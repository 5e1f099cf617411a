"""Times an update of the weights from another process, sleep and waking, against a running server.

    baton up MODEL --both 1 --load-format dummy --enable-sleep-mode --gpu-memory-utilization 0.6
    python benchmarks/weights.py MODEL

This process is the trainer: it holds random weights of MODEL's shape on the server's card, and
sends them by CUDA IPC, or without a card by gloo. Nothing else may use the card meanwhile. The aims
for an 8B model on an H100 are an update in 2 s, 90% of the memory freed, and waking in 3 s.
"""

import argparse
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import httpx
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from baton.trainer import WeightSender


def random_tensors(model: str, device: str) -> dict[str, torch.Tensor]:
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))  # type: ignore[no-untyped-call]
    return {
        name: torch.empty(each.shape, dtype=torch.bfloat16, device=device).normal_(std=0.02)
        for name, each in skeleton.named_parameters()
    }


def used_by_others() -> int:
    """Bytes on the card, less this process's tensors. Its CUDA context counts against Baton."""
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--rounds", type=int, default=5)
    options, key = parser.parse_args(), os.environ.get("BATON_ADMIN_KEY")
    has_card = torch.cuda.is_available()
    tensors = random_tensors(options.model, "cuda" if has_card else "cpu")
    sender = WeightSender(options.url, key, ipc=has_card)
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    http = httpx.Client(base_url=options.url, headers=headers, timeout=600)
    figures: dict[str, list[float]] = defaultdict(list)

    def timed(name: str, action: Callable[[], object]) -> None:
        began = time.monotonic()
        action()
        figures[f"{name}, s"].append(time.monotonic() - began)

    def post(path: str) -> Callable[[], object]:
        return lambda: http.post(path).raise_for_status()

    def answer() -> object:
        body = {"model": "", "prompt": [1, 2, 3], "max_tokens": 8, "temperature": 0, "logprobs": 0}
        return http.post("/v1/completions", json=body).raise_for_status().json()["choices"]

    for _ in range(options.rounds):
        before = answer()
        for each in tensors.values():
            each.normal_(std=0.02)
        timed("update", lambda: sender.send(tensors.items()))
        after, awake = answer(), used_by_others() if has_card else 0
        assert after != before, "the update has changed nothing"
        timed("sleep, level 1", post("/sleep?level=1"))
        if has_card:
            figures["memory freed, %"].append(100 * (1 - used_by_others() / awake))
        timed("wake, level 1", post("/wake_up"))
        assert answer() == after, "the sleep has changed the answer"
        timed("sleep, level 2", post("/sleep?level=2"))
        timed("wake the weights, level 2", post("/wake_up?tags=weights"))
        timed("update while asleep", lambda: sender.send(tensors.items()))
        timed("wake the cache", post("/wake_up?tags=kv_cache"))
        assert answer() == after, "the same weights have given another answer"

    size = sum(each.nbytes for each in tensors.values()) / 1e9
    print(f"{size:.2f} GB on {torch.cuda.get_device_name() if has_card else 'a CPU'}")
    for name, values in figures.items():
        print(f"{name:30} median {statistics.median(values):6.2f}  most {max(values):6.2f}")


if __name__ == "__main__":
    main()
