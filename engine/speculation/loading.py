"""Tells what kind of draft a checkpoint holds, checks that it fits its target, and loads it."""

import json
from pathlib import Path
from typing import Any

from baton.engine.config import EngineConfig
from baton.engine.execution.rank import Rank
from baton.engine.speculation.draft_model import ModelDrafter
from baton.engine.speculation.drafter import Drafter
from baton.engine.speculation.heads import EagleDrafter, MlpDrafter
from baton.models.heads.eagle import Eagle1, Eagle3
from baton.models.heads.mlp_speculator import MlpSpeculator
from baton.models.layers.loader import Loader
from baton.models.loading.config_files import read_config
from baton.models.model import Model
from baton.models.registry import build_model, load_spec
from baton.models.state import RecurrentSpec
from baton.models.traits import DecoderSpec
from baton.proto.errors import SetupError

_NAMES = {"draft": "a draft model", "eagle": "an EAGLE head", "mlp": "an MLP speculator"}


def load_drafter(
    config: EngineConfig,
    rank: Rank,
    load: Loader,
    folders: tuple[Path, Path],
    target: Model,
    context: int,
) -> Drafter:
    """`folders` are the target's and the draft's."""
    raw, most = read_config(folders[1]), config.draft_tokens
    kind = _kind(raw, load, config)
    if config.speculate not in ("auto", kind):
        raise SetupError(f"--speculate {config.speculate} was given, but it is {_NAMES[kind]}")
    # Models of one family pad the same tokens to different sizes.
    if not (kind == "draft" and _have_same_tokens(*folders)):
        _require("vocabulary", raw.get("vocab_size"), target.spec.vocab_size)
    if kind == "mlp":
        _require("hidden size", raw.get("emb_dim"), target.spec.hidden_size)
        if not isinstance(raw.get("n_predict"), int) or raw["n_predict"] < 1:
            raise SetupError("its config.json lacks n_predict")
        return MlpDrafter(rank, MlpSpeculator(load, raw, target.spec), target.spec, most)

    spec = load_spec(folders[1], trust_remote_code=config.trust_remote_code)
    if kind == "draft":
        draft = build_model(load, spec, context)
        if any(isinstance(each, RecurrentSpec) for each in draft.state_specs):
            raise SetupError("a draft model cannot have recurrent layers")
        if rank.device.type == "cuda" and not (draft.supports_graphs or config.enforce_eager):
            raise SetupError("its code does not run in CUDA graphs: add --enforce-eager")
        return ModelDrafter(rank, draft, target.spec.vocab_size, most)
    if raw["model_type"] != "llama" or not isinstance(spec, DecoderSpec):
        raise SetupError(f"an EAGLE head must be of the type 'llama', not {raw['model_type']!r}")
    _require("hidden size", spec.hidden_size, target.spec.hidden_size)
    if "draft_vocab_size" not in raw:
        return EagleDrafter(rank, Eagle1(load, spec, target, context), most)
    if target.spec.layers < 3:
        raise SetupError("an EAGLE-3 head needs a model of at least 3 layers")
    return EagleDrafter(rank, Eagle3(load, spec, target, context, raw["draft_vocab_size"]), most)


def _kind(raw: dict[str, Any], load: Loader, config: EngineConfig) -> str:
    if raw.get("model_type") == "mlp_speculator":
        return "mlp"
    # A first EAGLE head's config is that of a whole model, so only its weights give it away.
    unknowable = config.load_format == "dummy" and config.speculate == "eagle"
    return "eagle" if "draft_vocab_size" in raw or load.has("fc.weight") or unknowable else "draft"


def _require(what: str, own: object, wanted: int) -> None:
    if own != wanted:
        raise SetupError(f"its {what} is {own}, and the model's is {wanted}")


def _have_same_tokens(target: Path, draft: Path) -> bool:
    """False if that cannot be told. Raises SetupError if they differ."""
    files = [folder / "tokenizer.json" for folder in (target, draft)]
    if not all(file.exists() for file in files):
        return False
    ours, theirs = (json.loads(file.read_bytes())["model"]["vocab"] for file in files)
    if ours != theirs:
        raise SetupError("its tokenizer gives tokens other ids than the model's does")
    return True
