"""What a KV cache in fp8, or quantised weights, do to perplexity, on real weights.

    python -m benchmarks.perplexity GSM8K.jsonl [--model MODEL] [--formats [NAME ...]]

--formats writes the model in each format, with the packages that the tests' `makers.py` names.
A W8A8 format is scored twice, the second time with quantised activations.
The text is the questions and answers of OpenAI's GSM8K (MIT), joined and cut into windows.
"""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

from baton.engine.config import EngineConfig
from baton.engine.engine import Engine
from baton.engine.execution.startup import load_model
from baton.models.loading.config_files import read_config
from baton.models.loading.hub import fetch_checkpoint
from baton.models.loading.tokenizer import load_tokenizer
from baton.models.parallel import Shard
from baton.models.quantization.formats import read_quantization
from baton.proto.control import Generate
from baton.proto.sampling import SamplingParams
from benchmarks.speculation import read_rows
from tests.models.quantization.makers import REAL


def perplexity(model: str, config: EngineConfig, windows: list[list[int]]) -> float:
    loaded = load_model(fetch_checkpoint(model, weights=True), config, Shard())
    engine, scores = Engine(loaded, config, loaded.runner), []
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    for job, window in enumerate(windows):
        engine.submit(engine.sequence_for(Generate(job=job, prompt=window, params=params)))
    while (outputs := engine.step()) is not None:
        scores += [score.value for output in outputs for score in output.prompt_logprobs or []]
    return math.exp(-sum(scores) / len(scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--formats", nargs="*", choices=list(REAL))
    args = parser.parse_args()

    text = "\n\n".join(f"{row['question']}\n{row['answer']}" for row in read_rows(args.gsm8k))
    tokenizer = load_tokenizer(fetch_checkpoint(args.model, weights=False).folder)
    tokens = tokenizer(text, verbose=False).input_ids
    windows = [tokens[at : at + args.length] for at in range(0, len(tokens), args.length)]

    def report(name: str, model: str, **settings: Any) -> None:
        config = EngineConfig(speculate="off", max_model_len=args.length + 1, **settings)
        print(f"{name}: {perplexity(model, config, windows[: args.windows]):.4f}", flush=True)

    report("as stored", args.model)
    if args.formats is None:
        report("KV in fp8", args.model, kv_cache_dtype="fp8")
        return
    report("--quantization fp8", args.model, quantization="fp8")
    report("  as W8A8", args.model, quantization="fp8", activation_quantization="on")
    report("--quantization bitsandbytes", args.model, quantization="bitsandbytes")
    source = fetch_checkpoint(args.model, weights=True).folder
    for name in args.formats or REAL:
        with tempfile.TemporaryDirectory() as folder:
            report(name, str(written := REAL[name](source, Path(folder))[0]))
            if read_quantization(read_config(written)).has_w8a8:
                report("  as W8A8", str(written), activation_quantization="on")


if __name__ == "__main__":
    main()
