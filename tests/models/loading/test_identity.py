"""The digest of a checkpoint's weights, and the cache that spares a second start from it."""

import os
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from baton.models.loading.sources import CheckpointWeights, NamedTensors
from tests.engine.support import make_engine
from tests.support.checkpoints import save_tiny_llama
from tests.support.embedders import save_embedder


def digest(folder):
    return CheckpointWeights(folder, torch.device("cpu"), torch.float32).digest()


def flip_a_bit(file):
    """In the middle of a matrix, in place, keeping the file's size and modification time."""
    stat, data = file.stat(), bytearray(file.read_bytes())
    row = load_file(file)["model.layers.1.mlp.up_proj.weight"][60].numpy().tobytes()
    data[data.index(row)] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.fixture
def copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "copy")


@pytest.fixture
def hashed(tmp_path, monkeypatch):
    """Lets the cache take tiny files, and lists the weights that are read in full."""
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr("baton.models.loading.digest_cache.MIN_BYTES", 0)
    calls, compute = [], NamedTensors.digest
    monkeypatch.setattr(NamedTensors, "digest", lambda s: calls.append(s) or compute(s))
    return calls


def test_one_bit_changes_the_fingerprint_and_the_identity(tiny_model, copy):
    flip_a_bit(copy / "model.safetensors")
    one, other = make_engine(tiny_model).model, make_engine(copy).model
    assert one.fingerprint != other.fingerprint
    assert one.weights != other.weights


def test_the_identity_covers_the_pooling_and_not_the_types(tiny_model, tmp_path):
    plain = make_engine(tiny_model).model.weights
    assert make_engine(tiny_model, dtype="bfloat16", kv_cache_dtype="fp8").model.weights == plain
    mean = save_embedder(tiny_model, tmp_path / "mean", {"pooling_mode": "mean"})
    assert make_engine(mean).model.weights != plain


def test_the_digest_does_not_depend_on_the_files(tiny_model, tmp_path):
    tensors = load_file(tiny_model / "model.safetensors")
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    sharded = save_tiny_llama(tmp_path / "sharded", max_shard_size="100KB")
    assert digest(tiny_model) == digest(sharded) == digest(tmp_path)


def test_scalars_empty_tensors_and_types_that_numpy_lacks(tmp_path):
    def of(dtype):
        tensors = {"scale": torch.tensor(0.0), "none": torch.zeros(0, 3), "w": torch.zeros(2, 3)}
        save_file({k: v.to(dtype) for k, v in tensors.items()}, tmp_path / "model.safetensors")
        return digest(tmp_path)

    assert len({of(each) for each in (torch.bfloat16, torch.float16, torch.float8_e4m3fn)}) == 3


def test_a_stored_digest_is_used_until_the_file_changes(copy, hashed, tmp_path, monkeypatch):
    monkeypatch.setattr("baton.models.loading.digest_cache.MIN_AGE_SECONDS", 0)
    first = digest(copy)
    assert (digest(copy), len(hashed)) == (first, 1)
    (entry,) = (tmp_path / "assets/baton/weight-digests-v1").glob("?" * 64)
    entry.write_text(first[:20])
    assert (digest(copy), len(hashed)) == (first, 2)
    flip_a_bit(copy / "model.safetensors")
    assert digest(copy) != first


def test_the_digest_of_a_file_that_was_just_written_is_not_stored(copy, hashed, monkeypatch):
    monkeypatch.setattr("baton.models.loading.digest_cache.MIN_AGE_SECONDS", 600)
    assert digest(copy) == digest(copy)
    assert len(hashed) == 2


def test_a_cache_that_cannot_be_written(tiny_model, copy, hashed, tmp_path, monkeypatch):
    monkeypatch.setattr("baton.models.loading.digest_cache.MIN_AGE_SECONDS", 0)
    (tmp_path / "assets").write_text("not a folder")
    assert digest(copy) == digest(tiny_model)
