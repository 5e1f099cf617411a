"""Tiny checkpoints with an MTP head under its published names, and what that head drafts.

The reference is a model of transformers with the head's layers alone. It runs on the whole sequence
each time, with its makers' positions and no cache.
"""

import re

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.engine.support import random_prompt
from tests.models.support import config_of, save_random
from tests.support.oracle import greedy_tokens, reference_model

PROMPTS, REPLY = [random_prompt(length, length) for length in (1, 19, 35)], 20

# By the start of a tensor's name in the reference: its place in a checkpoint.
QWEN = {
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "model.layers": "mtp.layers",
    "model.norm": "mtp.norm",
}
NEMOTRON = {name: f"mtp.layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj")}
NEMOTRON |= {"backbone.layers": "mtp.layers", "backbone.norm_f": "mtp.layers.1.final_layernorm"}


def after_layer(count):
    places = {name: f"model.layers.{count}.{name}" for name in ("enorm", "hnorm", "eh_proj")}
    return places | {
        "model.layers.0": f"model.layers.{count}",
        "model.norm": f"model.layers.{count}.shared_head.norm",
    }


_ONE = {"num_hidden_layers": 1}
_FULL, _SPARSE = _ONE | {"layer_types": ["full_attention"]}, _ONE | {"first_k_dense_replace": 0}
_NEXTN, _EVERY_KEY = {"num_nextn_predict_layers": 1}, {"index_topk": 64}
# By case: what announces the head, what turns the config into the head's, and the head's names.
LAYOUTS = {
    "qwen3_5_text": ({"mtp_num_hidden_layers": 1}, _FULL, QWEN),
    "qwen3_5_moe_text": ({"mtp_num_hidden_layers": 1}, _FULL, QWEN),
    "qwen3_next": ({}, _FULL | {"mlp_only_layers": []}, QWEN),
    "nemotron_h": (_NEXTN, {"num_hidden_layers": 2, "hybrid_override_pattern": "*E"}, NEMOTRON),
    "glm4_moe": (_NEXTN, _SPARSE, after_layer(2)),
    "deepseek_v3": (_NEXTN, _SPARSE, after_layer(2)),
    "glm_moe_dsa": (_NEXTN | _EVERY_KEY, _SPARSE | {"indexer_types": ["full"]}, after_layer(3)),
}


class MtpCheckpoint:
    """The head has learnt the target's greedy replies to `PROMPTS` by heart, so it drafts well."""

    def __init__(self, folder, case):
        announced, own, places = LAYOUTS[case]
        self.folder = save_random(folder / "model", config_of(case, **announced))
        self.target = reference_model(str(self.folder))
        save_random(folder / "head", config_of(case, **announced | own))
        self.head = AutoModelForCausalLM.from_pretrained(folder / "head")
        self.norm_offset = float(places is QWEN)
        self.eps = getattr(self.head.config, "rms_norm_eps", 1e-5)
        self.w = {
            name: 1 - self.norm_offset + 0.15 * torch.randn(64) for name in ("enorm", "hnorm")
        }
        self.w["eh_proj"] = 0.15 * torch.randn(64, 128)
        self.texts = [prompt + greedy_tokens(self.folder, prompt, REPLY) for prompt in PROMPTS]
        self._train()

        self.head.save_pretrained(folder / "head")
        own = load_file(folder / "head/model.safetensors")
        own |= {f"{name}.weight": weight.detach() for name, weight in self.w.items()}
        tensors = load_file(self.folder / "model.safetensors")
        for start, place in places.items():
            pattern = re.compile(rf"^{re.escape(start)}(?=\.)")
            tensors |= {pattern.sub(place, k): v for k, v in own.items() if pattern.match(k)}
        save_file(tensors, self.folder / "with-head")  # the reference still maps the old file
        (self.folder / "with-head").replace(self.folder / "model.safetensors")

    def _states(self, tokens):
        with torch.no_grad():
            return self.target.base_model(torch.tensor([tokens]), use_cache=False)[0][0]

    def _predict(self, states, next_tokens):
        embedded = self.target.get_input_embeddings()(torch.tensor(next_tokens)).detach()
        parts = [
            F.rms_norm(x, (64,), self.w[name] + self.norm_offset, self.eps)
            for x, name in ((embedded, "enorm"), (states, "hnorm"))
        ]
        x = F.linear(torch.cat(parts, dim=1), self.w["eh_proj"])
        return self.head.base_model(inputs_embeds=x[None], use_cache=False)[0][0]

    def _logits(self, states):
        return F.linear(states, self.target.lm_head.weight.detach().clone())

    def _train(self):
        learnt = [weight.requires_grad_() for weight in self.w.values()]
        optimizer = torch.optim.Adam([*learnt, *self.head.base_model.parameters()], 0.01)
        examples = [(self._states(text[:-2]).clone(), text) for text in self.texts]
        for states, text in examples * 12:
            predicted = self._predict(states, text[1:-1])[1 - REPLY :]
            optimizer.zero_grad()
            F.cross_entropy(self._logits(predicted), torch.tensor(text[1 - REPLY :])).backward()
            optimizer.step()

    @torch.no_grad()
    def drafts(self, tokens, count):
        states, tokens = self._states(tokens[:-1]), list(tokens)
        for _ in range(count):
            states = torch.cat((states, self._predict(states, tokens[1:])[-1:]))
            tokens.append(int(self._logits(states[-1]).argmax()))
        return tokens[-count:]
