"""Random heads in their published layouts, and what each drafts, in plain PyTorch.

Nothing here uses Baton's layers. The target's states come from transformers, and a head is run on
the whole sequence each time, with its makers' positions and no cache.
"""

import json
import math

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import VOCAB_SIZE
from tests.support.oracle import greedy_tokens, reference_model

HIDDEN, INNER, HEADS, KV_HEADS, DIM, EPS = 64, 96, 4, 2, 16, 1e-6
LLAMA = {
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "num_hidden_layers": 1,
    "max_position_embeddings": 32,  # published heads name less than their targets have
    "rms_norm_eps": EPS,
}


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS)


def rotate(x):
    angles = torch.outer(torch.arange(x.shape[1]), 10000 ** -(torch.arange(0, DIM, 2) / DIM))
    low, high = x.chunk(2, dim=-1)
    return torch.cat(
        (low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin()), -1
    )


def layer_shapes(prefix, inputs, hidden=HIDDEN):
    shapes = {
        "self_attn.q_proj": (HEADS * DIM, inputs),
        "self_attn.k_proj": (KV_HEADS * DIM, inputs),
        "self_attn.v_proj": (KV_HEADS * DIM, inputs),
        "self_attn.o_proj": (hidden, HEADS * DIM),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (INNER, hidden),
        "mlp.up_proj": (INNER, hidden),
        "mlp.down_proj": (hidden, INNER),
    }
    return {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}


class Head:
    def __init__(self, folder, target, config, shapes, *, extra=(), pickled=False):
        torch.manual_seed(1)
        self.folder, self.target = folder, reference_model(str(target))
        self.w = {
            name: 0.15 * torch.randn(shape) + (len(shape) == 1 and name.endswith("weight"))
            for name, shape in shapes.items()
        }
        self.w.update(extra)
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        if pickled:
            torch.save(self.w, folder / "pytorch_model.bin")
        else:
            save_file(self.w, folder / "model.safetensors")

    def linear(self, name, x):
        return F.linear(x, self.w[f"{name}.weight"], self.w.get(f"{name}.bias"))

    def layer(self, name, x, residual):
        q, k, v = (
            self.linear(f"{name}.self_attn.{p}_proj", x).unflatten(1, (-1, DIM)).transpose(0, 1)
            for p in "qkv"
        )
        attended = F.scaled_dot_product_attention(
            rotate(q), rotate(k), v, is_causal=True, enable_gqa=True
        )
        x = residual + self.linear(f"{name}.self_attn.o_proj", attended.transpose(0, 1).flatten(1))
        y = rms(x) * self.w[f"{name}.post_attention_layernorm.weight"]
        gated = F.silu(self.linear(f"{name}.mlp.gate_proj", y)) * self.linear(
            f"{name}.mlp.up_proj", y
        )
        return x + self.linear(f"{name}.mlp.down_proj", gated)

    @torch.inference_mode()
    def drafts(self, tokens, count):
        ids = torch.tensor([tokens[:-1]])
        result = self.target.base_model(ids, output_hidden_states=True, use_cache=False)
        states, ids = list(self.read_target(result)), list(tokens[1:])
        for depth in range(count):
            state, token = self.step(states, ids, depth)
            states.append(state)
            ids.append(int(token))
        return ids[-count:]

    def read_target(self, result):
        return result.last_hidden_state[0]


class Eagle1(Head):
    def __init__(self, folder, target):
        shapes = layer_shapes("layers.0", HIDDEN) | layer_shapes("layers.1", HIDDEN)
        shapes |= {"fc.weight": (HIDDEN, 2 * HIDDEN), "fc.bias": (HIDDEN,)}
        shapes |= {
            "embed_tokens.weight": (VOCAB_SIZE, HIDDEN),
            "layers.1.input_layernorm.weight": (HIDDEN,),
        }
        super().__init__(folder, target, LLAMA | {"num_hidden_layers": 2}, shapes, pickled=True)

    def step(self, states, ids, depth):
        x = self.linear(
            "fc", torch.cat((self.w["embed_tokens.weight"][ids], torch.stack(states)), -1)
        )
        x = self.layer("layers.0", x, x)
        x = self.layer("layers.1", rms(x) * self.w["layers.1.input_layernorm.weight"], x)
        return x[-1], self.target.lm_head(x[-1]).argmax()


class Eagle3(Head):
    """`config` has its switches. Without `known` tokens it has no LM head of its own."""

    def __init__(self, folder, target, known=100, config=(), taps=None, layer="midlayer"):
        self.config, self.taps, self.name = LLAMA | dict(config), taps, layer
        hidden, count = self.config["hidden_size"], len(taps or "abc")
        shapes = layer_shapes(layer, 2 * hidden, hidden) | {"fc.weight": (hidden, count * HIDDEN)}
        norms = (f"{layer}.hidden_norm", f"{layer}.input_layernorm", "norm")
        shapes |= {f"{name}.weight": (hidden,) for name in norms}
        if self.config.get("fc_norm"):
            shapes |= {f"fc_norm.{at}.weight": (HIDDEN,) for at in range(count)}
        if self.config.get("norm_before_fc"):
            shapes["input_norm.weight"] = (count * HIDDEN,)
        if hidden != HIDDEN:
            shapes["embed_tokens.weight"] = (VOCAB_SIZE, hidden)
        maps = {}
        if known:
            shapes["lm_head.weight"], self.config["draft_vocab_size"] = (known, hidden), known
            ids = torch.randperm(VOCAB_SIZE, generator=torch.Generator().manual_seed(0))[:known]
            maps["d2t"] = ids.sort().values - torch.arange(known)
            maps["t2d"] = torch.isin(torch.arange(VOCAB_SIZE), ids)
        super().__init__(folder, target, self.config, shapes, extra=maps)

    def norm(self, name, x):
        return rms(x) * self.w[f"{name}.weight"]

    def read_target(self, result):
        layers = self.target.config.num_hidden_layers
        inputs = [result.hidden_states[at][0] for at in self.taps or (2, layers // 2, layers - 3)]
        if self.config.get("fc_norm"):
            inputs = [self.norm(f"fc_norm.{at}", x) for at, x in enumerate(inputs)]
        x = torch.cat(inputs, -1)
        return self.linear("fc", self.norm("input_norm", x) if "input_norm.weight" in self.w else x)

    def step(self, states, ids, depth):
        table = self.w.get("embed_tokens.weight", self.target.get_input_embeddings().weight)
        states, embedded = (
            torch.stack(states),
            self.norm(f"{self.name}.input_layernorm", table[ids]),
        )
        normed = self.norm(f"{self.name}.hidden_norm", states)
        residual = normed if self.config.get("norm_before_residual") else states
        state = self.layer(self.name, torch.cat((embedded, normed), -1), residual)[-1]
        final = self.norm("norm", state)
        best = F.linear(final, self.w.get("lm_head.weight", self.target.lm_head.weight)).argmax()
        best += self.w["d2t"][best] if "d2t" in self.w else 0
        return final if self.config.get("norm_output") else state, best


class Mlp(Head):
    def __init__(self, folder, target, tied=False):
        self.tied, self.width, shapes = tied, 48, {}
        for i in range(1 if tied else 3):
            shapes |= {
                f"speculator.{part}.{i}.weight": (VOCAB_SIZE, 48) for part in ("emb", "head")
            }
            shapes |= {f"speculator.ln.{i}.{part}": (48,) for part in ("weight", "bias")}
        for i in range(2 if tied else 3):
            shapes[f"speculator.proj.{i}.weight"] = (48, 48 if i else HIDDEN)
        config = {"model_type": "mlp_speculator", "vocab_size": VOCAB_SIZE, "emb_dim": HIDDEN}
        config |= {"inner_dim": 48, "n_predict": 3, "tie_weights": tied, "scale_input": tied}
        super().__init__(folder, target, config, shapes)

    def step(self, states, ids, depth):
        stage, projection = (0, min(depth, 1)) if self.tied else (depth, depth)
        state = rms(states[-1]) / math.sqrt(2) if self.tied and depth == 0 else states[-1]
        kept = 0.5 ** (0.5 / 3)
        embedded = self.w[f"speculator.emb.{stage}.weight"][ids[-1]] * math.sqrt(
            (1 - kept**2) * self.width / 2
        )
        mixed = rms(self.linear(f"speculator.proj.{projection}", state) * kept + embedded)
        state = F.gelu(
            mixed * self.w[f"speculator.ln.{stage}.weight"] + self.w[f"speculator.ln.{stage}.bias"]
        )
        return state, self.linear(f"speculator.head.{stage}", state).argmax()


class DraftModel:
    """The target with noise on its weights, so that it is often right."""

    def __init__(self, folder, target):
        model = AutoModelForCausalLM.from_pretrained(target)
        torch.manual_seed(1)
        for parameter in model.parameters():
            parameter.data += 0.004 * torch.randn_like(parameter)
        model.save_pretrained(folder)
        self.folder = folder

    def drafts(self, tokens, count):
        return greedy_tokens(self.folder, tokens, count)


def save_drafts(folder, target):
    """By name: the value of --speculate, and the draft."""
    return {
        "draft": ("draft", DraftModel(folder / "draft", target)),
        "eagle": ("eagle", Eagle1(folder / "eagle", target)),
        "eagle-3": ("eagle", Eagle3(folder / "eagle-3", target)),
        "mlp": ("mlp", Mlp(folder / "mlp", target)),
        "tied mlp": ("mlp", Mlp(folder / "tied-mlp", target, tied=True)),
    }
