"""Real SmolLM2, quantised by llama.cpp and compared with it. Its programs must be on PATH."""

import json
import math
import re
import shutil
import subprocess

import pytest

from baton.models.loading.hub import fetch_checkpoint
from baton.models.loading.tokenizer import load_tokenizer
from tests import ROOT
from tests.engine.support import generate, make_engine, request
from tests.models.loading.gguf.support import dequantize_llama, varied_text, write_gguf
from tests.models.support import assert_logprobs_match, handed_over
from tests.support.checkpoints import SMOL_135M

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp"),
]
WINDOW, WINDOWS = 256, 6


def run(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def source():
    return fetch_checkpoint(SMOL_135M, weights=True).folder


@pytest.fixture(scope="module")
def quantized(source, tmp_path_factory):
    """Only its down projections are wide enough for Q4_K and Q6_K. The rest is Q5_0 and Q8_0."""
    folder = tmp_path_factory.mktemp("smol")
    plain = write_gguf(source, folder / "F16.gguf", lambda name: "F16")
    run("llama-quantize", plain, folder / "Q4_K_M.gguf", "Q4_K_M", 1)
    plain.unlink()
    return folder / "Q4_K_M.gguf"


def encode(file, text):
    return load_tokenizer(fetch_checkpoint(str(file), weights=False).folder).encode(text)


def test_token_ids(quantized, tmp_path):
    text = varied_text(3000, "<|im_end|>", "<|im_start|>") + (ROOT / "README.md").read_text()
    (file := tmp_path / "text").write_bytes(text.encode())
    printed = run("llama-tokenize", "-m", quantized, "-f", file, "--ids", "--no-escape").stdout
    assert encode(quantized, text) == json.loads(printed)


def test_perplexity(quantized):
    """llama.cpp scores the second half of each window."""
    text, options = ROOT / "LICENSE", ("-c", WINDOW, "-b", WINDOW, "--chunks", WINDOWS, "-t", 1)
    done = run("llama-perplexity", "-m", quantized, "-f", text, *options)
    expected = float(re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)[1])
    ids, values = encode(quantized, text.read_text()), []
    engine = make_engine(quantized, max_model_len=2 * WINDOW, num_blocks=64, max_num_seqs=2)
    for start in range(0, WINDOW * WINDOWS, WINDOW):
        (answer,) = generate(engine, request(ids[start : start + WINDOW], 1, prompt_logprobs=0))
        values += [each.value for each in answer.outputs[0].prompt_logprobs[WINDOW // 2 :]]
    own = math.exp(-sum(values) / len(values))
    print(f"perplexity: {own:.4f}, and {expected:.4f} in llama.cpp")
    assert own == pytest.approx(expected, rel=0.01)


def test_from_one_rank_to_two_with_a_split_file(quantized, source, tmp_path):
    run("llama-gguf-split", "--split-max-tensors", 200, quantized, tmp_path / "smol")
    text = "A relay team passes a baton from runner to runner. " * 3
    flags = ("--max-model-len", 128, "--num-blocks", 64)
    (choice,) = handed_over(tmp_path / "smol-00001-of-00002.gguf", [text], (1, 2), "off", *flags)
    plain, scores = dequantize_llama(quantized, source, tmp_path / "plain"), choice["logprobs"]
    assert_logprobs_match(
        plain, encode(quantized, text), choice["token_ids"], scores["token_logprobs"]
    )
