"""Tiny random checkpoints in the layout of sentence-transformers, and the vectors they define."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.oracle import reference_model


def save_embedder(source, folder, pooling, *later):
    """`later` has the modules after the pooling, each as (class, config)."""
    shutil.copytree(source, folder)
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate([("Pooling", pooling), *later], 1):
        path = folder / f"{index}_{kind}"
        modules.append({"path": path.name, "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            path.mkdir()
            (path / "config.json").write_text(json.dumps(config))
        if kind == "Dense":
            torch.manual_seed(index)
            linear = torch.nn.Linear(config["in_features"], config["out_features"])
            save_file(linear.state_dict(prefix="linear."), path / "model.safetensors")
    numbered = [each | {"idx": index, "name": str(index)} for index, each in enumerate(modules)]
    (folder / "modules.json").write_text(json.dumps(numbered))
    return folder


def dense(inputs, outputs, activation="torch.nn.modules.activation.Tanh"):
    config = {"in_features": inputs, "out_features": outputs, "activation_function": activation}
    return "Dense", config


@torch.inference_mode()
def pooled(model, ids, *modes):
    """From the final states that transformers gives."""
    output = reference_model(str(model))(torch.tensor([ids]), output_hidden_states=True)
    states, weights = output.hidden_states[-1][0], torch.arange(1.0, len(ids) + 1)
    vectors = {
        "cls": states[0],
        "max": states.max(0).values,
        "mean": states.mean(0),
        "mean_sqrt_len_tokens": states.sum(0) / len(ids) ** 0.5,
        "weightedmean": weights @ states / weights.sum(),
        "lasttoken": states[-1],
    }
    return torch.cat([vectors[mode] for mode in modes])


def through_dense(folder, vector):
    tensors = load_file(folder / "model.safetensors")
    return tensors["linear.weight"] @ vector + tensors["linear.bias"]


def about(vector):
    return pytest.approx(vector.tolist(), abs=1e-4)
