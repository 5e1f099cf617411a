"""Finding a GGUF model, on this host and on a hub, and refusing files that cannot be served."""

import logging
import os
import random
import shutil
import struct
import subprocess
import sys

import gguf
import pytest
import torch

from baton.models.loading.config_files import read_config
from baton.models.loading.gguf.names import choose_file, hub_reference
from baton.models.loading.hub import fetch_checkpoint
from baton.models.loading.overrides import overridden
from baton.models.loading.sources import CheckpointWeights
from baton.models.registry import load_spec
from baton.proto.errors import SetupError
from tests.models.loading.gguf.support import dequantize_llama, write_gguf
from tests.models.loading.test_hub import fetch
from tests.models.support import prompt_logprobs
from tests.support.checkpoints import CHAT_TEMPLATE, EOS, save_tiny_llama

SMALL_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
GATEWAY = """
import sys
from baton.services.common.no_torch import keep_torch_out
keep_torch_out()
from baton.models.loading.hub import fetch_checkpoint
from baton.models.loading.tokenizer import load_tokenizer
from baton.models.registry import load_spec
folder = fetch_checkpoint(sys.argv[1], weights=False).folder
print(repr((load_spec(folder).eos_ids, load_tokenizer(folder).chat_template)))
"""


def weights_of(model):
    folder = fetch_checkpoint(str(model), weights=True).folder
    return CheckpointWeights(folder, torch.device("cpu"), torch.float32)


def identity(model):
    return fetch_checkpoint(str(model), weights=True).config_digest, weights_of(model).digest()


def split(llama, folder):
    folder.mkdir()
    write_gguf(llama, folder / "tiny-Q8_0.gguf", lambda name: "Q8_0", split_max_tensors=8)
    return sorted(folder.iterdir())


def test_one_model_has_one_identity_however_it_is_named_or_split(llama, file, tmp_path):
    parts, blob = split(llama, tmp_path / "parts"), shutil.copy(file, tmp_path / "sha256-12ab")
    other = write_gguf(llama, tmp_path / "tiny-Q4_0.gguf", lambda name: "Q4_0")
    assert len(parts) == 3
    for name in (parts[0], parts[2], tmp_path / "parts", f"{tmp_path / 'parts'}:q8_0", blob):
        assert identity(name) == identity(file)
    assert identity(f"{tmp_path}:Q4_0") == identity(other) != identity(file)


def test_a_file_that_is_written_again_is_read_again(llama, file):
    before = identity(file)
    write_gguf(llama, file, lambda name: "Q8_0", {"llama.context_length": 77})
    checkpoint = fetch_checkpoint(str(file), weights=True)
    assert load_spec(checkpoint.folder).context == 77
    assert identity(file)[0] != before[0]
    changed = overridden(checkpoint, '{"max_position_embeddings": 50}').folder
    assert (load_spec(changed).context, weights_of(changed).digest()) == (50, before[1])


def test_the_files_sampling_defaults_and_ends_are_kept(llama, tmp_path):
    keys = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    file = write_gguf(
        llama, tmp_path / "m.gguf", metadata=keys | {"tokenizer.ggml.eot_token_id": 7}
    )
    folder = fetch_checkpoint(str(file), weights=False).folder
    assert read_config(folder, "generation_config.json") == {"temperature": 0.6, "top_k": 20}
    assert load_spec(folder).eos_ids == (7, EOS)


@pytest.mark.slow
def test_the_gateways_part_needs_no_torch(file):
    printed = subprocess.check_output([sys.executable, "-c", GATEWAY, file], text=True)
    assert printed.strip() == repr(((EOS,), CHAT_TEMPLATE))


def test_a_rare_type_is_expanded_and_the_log_says_so(tmp_path, caplog):
    source = save_tiny_llama(tmp_path / "source", intermediate_size=256)
    file = write_gguf(source, tmp_path / "m.gguf", lambda x: "TQ2_0" if "down" in x else "BF16")
    with caplog.at_level(logging.WARNING):
        own = prompt_logprobs(file)
    assert "no products for TQ2_0" in caplog.text
    expected = prompt_logprobs(dequantize_llama(file, source, tmp_path / "plain"))
    torch.testing.assert_close(own, expected, atol=2e-4, rtol=0)


def test_a_tag_names_one_model():
    names = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-IQ4_K_M.gguf", "m-Q4_K.gguf", "m-BF16.gguf"]
    names += ["mmproj-m-F16.gguf", "m.f16.gguf", "README.md", "m-UD-Q2_K_XL.gguf"]
    names += [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (2, 1)]
    chosen = {"q4_k_m": 0, "UD-Q4_K_M": 1, "Q4_K": 3, "F16": 6, "Q2_K_XL": 8, "Q8_0": 10}
    assert {tag: names.index(choose_file(names, tag, "r")) for tag in chosen} == chosen
    with pytest.raises(SetupError, match=r"r has no GGUF model Q5_0. It has .*m-BF16.gguf"):
        choose_file(names, "Q5_0", "r")
    with pytest.raises(SetupError, match=r"name one of .*: a-Q4_0.gguf, b-Q4_0.gguf"):
        choose_file(["a-Q4_0.gguf", "b-Q4_0.gguf"], "Q4_0", "r")
    spellings = ["a/b:Q4_K_M", "hf.co/a/b:Q4_K_M", "hf.co/a/b", "hf.co/a/b:latest"]
    assert set(map(hub_reference, spellings)) == {("a/b", "Q4_K_M")}
    assert (hub_reference("a/b/c/d.gguf"), hub_reference("a/b")) == (("a/b", "c/d.gguf"), None)


def test_a_tag_finds_a_model_with_a_suffix_or_in_two_forms():
    names = ["m-Q4_K_M-imat.gguf", "m-Q4_K-imat.gguf", "m-Q8_0-imat.gguf", "m-Q8_0.gguf"]
    names += ["m-q5_0.gguf", "m-q5_0-00001-of-00002.gguf", "m-q5_0-00002-of-00002.gguf"]
    chosen = {"Q4_K_M": 0, "Q4_K": 1, "Q8_0": 3, "Q5_0": 4, names[6]: 5}
    assert {tag: names.index(choose_file(names, tag, "r")) for tag in chosen} == chosen


@pytest.mark.slow
@pytest.mark.parametrize("spell", [str, os.path.relpath], ids=["absolute", "relative"])
def test_offline_after_one_type_of_several_was_downloaded(hub, file, spell):
    commit = hub.publish("acme/tiny", {file.name: file.read_bytes(), "tiny-Q4_0.gguf": b"other"})
    script = "import huggingface_hub as h; h.snapshot_download('acme/tiny', allow_patterns='*Q8*')"
    subprocess.run([sys.executable, "-c", script], env=hub.environment(), check=True)
    found = fetch(hub, "acme/tiny:Q8_0", HF_HUB_OFFLINE="1", HF_HOME=spell(hub.home))
    assert found.split() == [commit, *sorted([*SMALL_FILES, "model-00001-of-00001.gguf"])]


@pytest.mark.slow
def test_from_a_hub(hub, llama, file, tmp_path):
    parts = {f"Q8_0/{part.name}": part.read_bytes() for part in split(llama, tmp_path / "parts")}
    others = {"tiny-Q4_0.gguf": file.read_bytes()[:-100], "mmproj-Q8_0.gguf": b"tower"}
    commit = hub.publish("acme/tiny", parts | others)
    assert fetch(hub, "acme/tiny:Q8_0", weights=False).split() == [commit, *SMALL_FILES]
    assert "acme/tiny/tiny-Q4_0.gguf is truncated" in fetch(hub, "acme/tiny:Q4_0")
    assert not list(hub.home.rglob("*.gguf"))  # headers were read, and nothing was downloaded
    assert "such as :Q4_K_M" in fetch(hub, "acme/tiny")

    whole = fetch(hub, "hf.co/acme/tiny:Q8_0")
    assert sum(name.endswith(".gguf") for name in whole.split()) == len(parts)
    hub.absent = 404  # a mirror, which cannot list
    assert "needs the file's name" in fetch(hub, "acme/tiny:F16")
    assert fetch(hub, f"acme/tiny:{min(parts)}") == whole
    hub.close()
    assert fetch(hub, "acme/tiny:Q8_0") == fetch(hub, "acme/tiny:q8_0", commit) == whole


def patched(after, skip, new):
    """Overwrites the bytes that lie `skip` beyond the first `after`."""

    def change(data):
        at = data.index(after) + len(after) + skip
        return data[:at] + new + data[at + len(new) :]

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "is not a GGUF file"),
        (lambda data: b"<!DOCTYPE html>", "is not a GGUF file"),
        (lambda data: data[:500], "truncated: it ends within its header"),
        (lambda data: data[:-100], r"truncated: it has [\d,]+ of [\d,]+ bytes"),
        (patched(b"GGUF", 0, struct.pack("<I", 1)), "version 1 GGUF"),
        (patched(b"GGUF", 0, struct.pack(">I", 3)), "big-endian"),
        (patched(b"GGUF", 4, struct.pack("<Q", 2**60)), "claims more than 128 MiB"),
        (patched(b"ggml.tokens", 8, struct.pack("<Q", 2**40)), "claims more than 128 MiB"),
        (patched(b"token_embd.weight", 20, b"\x63"), "token_embd.* has the tensor type 99"),
        (patched(b"token_embd.weight", 20, b"\x0f"), "has the tensor type Q8_K"),
        (patched(b"token_embd.weight", 4, b"\x41"), "not whole Q8_0 blocks"),
        (patched(b"general.architecture", 12, b"mamba"), "architecture 'mamba'"),
        (patched(b"blk.1.ffn_", 0, b"x"), r"blk\.1\.ffn_x.*knows no such tensor in llama"),
        (patched(b"llama.block_", 0, b"x"), "lacks the key llama.block_count"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(file, change, message):
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(SetupError, match=message):
        weights_of(file)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.attention.causal", False),
        ("llama.attention.head_count", [4, 2]),
        ("llama.attention.value_length", 8),
        ("llama.rope.scaling.type", "other"),
        ("llama.block_count", 10**9),
    ],
)
def test_a_switch_that_cannot_be_followed_is_refused_by_name(llama, tmp_path, key, value):
    with pytest.raises(SetupError, match=f"{key} .* is not supported"):
        weights_of(write_gguf(llama, tmp_path / "m.gguf", metadata={key: value}))


def test_missing_and_foreign_parts_are_refused(llama, tmp_path):
    first, second, third = split(llama, tmp_path / "parts")
    with pytest.raises(SetupError, match="is one of 3 parts"):
        weights_of(shutil.copy(first, tmp_path / "alone.gguf"))
    second.unlink()
    with pytest.raises(SetupError, match=f"cannot read .*{second.name}"):
        weights_of(first)
    shutil.copy(third, second)
    with pytest.raises(SetupError, match="do not belong together"):
        weights_of(first)
    with pytest.raises(SetupError, match=r"there is no file absent\.gguf"):
        weights_of("absent.gguf")


def test_a_scale_that_is_no_number_is_refused(file):
    tensors = gguf.GGUFReader(file, "r+").tensors
    next(each for each in tensors if "ffn_up" in each.name).data[0, :2] = 255
    with pytest.raises(SetupError, match="up_proj has a scale that is not a number"):
        prompt_logprobs(file)


@pytest.mark.slow
def test_damage_anywhere_in_the_header_raises_no_other_error(file):
    data, end = file.read_bytes(), gguf.GGUFReader(file).data_offset
    chance, refused = random.Random(0), 0
    for _ in range(400):
        at = chance.randrange(end)
        file.write_bytes(data[:at] + bytes([chance.choice((0, 1, 9, 255))]) + data[at + 1 :])
        try:
            load_spec(fetch_checkpoint(str(file), weights=True).folder)
            weights_of(file).digest()
        except SetupError:
            refused += 1
    assert refused > 100
