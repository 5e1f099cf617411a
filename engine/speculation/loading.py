"""Tells what kind of draft a checkpoint holds, checks that it fits its target, and loads it."""

import json
import logging
from pathlib import Path
from typing import Any

from baton.engine.config import EngineConfig
from baton.engine.execution.rank import Rank
from baton.engine.speculation.draft_model import ModelDrafter
from baton.engine.speculation.drafter import Drafter
from baton.engine.speculation.heads import EagleDrafter, MlpDrafter
from baton.models.decoder import Decoder
from baton.models.encoder_spec import EncoderSpec
from baton.models.heads import mtp
from baton.models.heads.eagle import Eagle1, Eagle3
from baton.models.heads.eagle_config import is_eagle3, layer_config, read_eagle3, read_layers
from baton.models.heads.mlp_speculator import MlpSpeculator
from baton.models.layers.loader import Loader
from baton.models.loading.config_files import read_config
from baton.models.model import Model
from baton.models.registry import build_model, load_spec
from baton.models.state import RecurrentSpec
from baton.proto.errors import SetupError

_NAMES = {"draft": "a draft model", "eagle": "an EAGLE head", "mlp": "an MLP speculator"}


_log = logging.getLogger(__name__)


def load_own_head(config: EngineConfig, rank: Rank, load: Loader, target: Model) -> Drafter | None:
    """Drafts with the target's MTP head. Under `auto`, None if it has none that loads."""
    spec = target.spec.mtp if isinstance(target, Decoder) and target.generates else None
    if config.speculate == "auto" and not (spec and mtp.is_stored(load, spec)):
        return None
    try:
        if not (spec and isinstance(target, Decoder)):
            raise SetupError("its config announces none that Baton can run")
        head = mtp.Mtp(load, spec, target)
    except SetupError as error:
        problem = f"cannot draft with the checkpoint's MTP head: {error}"
        # Other ranks read other parts of the head, and may have loaded theirs.
        if config.speculate == "mtp" or config.ranks > 1:
            raise SetupError(f"{problem}. --speculate ngram or off does without it") from error
        _log.warning("%s", problem)
        return None
    _log.info("loaded the checkpoint's MTP head")
    return EagleDrafter(rank, head, config.draft_tokens)


def load_drafter(
    config: EngineConfig,
    rank: Rank,
    load: Loader,
    folders: tuple[Path, Path],
    target: Model,
    context: int,
) -> Drafter:
    """Loads the drafter that suits the draft's checkpoint.

    `folders` are the target's and the draft's.
    """
    raw, most = read_config(folders[1]), config.draft_tokens
    kind = _kind(raw, load, config)
    if config.speculate not in ("auto", kind):
        raise SetupError(f"--speculate {config.speculate} was given, but it is {_NAMES[kind]}")
    # Models of one family pad the same tokens to different sizes.
    if not (kind == "draft" and _have_same_tokens(*folders)):
        _require("vocabulary", layer_config(raw).get("vocab_size"), target.spec.vocab_size)
    if kind == "mlp":
        _require("hidden size", raw.get("emb_dim"), target.spec.hidden_size)
        if not isinstance(raw.get("n_predict"), int) or raw["n_predict"] < 1:
            raise SetupError("its config.json lacks n_predict")
        return MlpDrafter(rank, MlpSpeculator(load, raw, target.spec), target.spec, most)

    if kind == "draft":
        spec = load_spec(folders[1], trust_remote_code=config.trust_remote_code)
        if isinstance(spec, EncoderSpec):
            raise SetupError("it is an encoder")
        draft = build_model(load, spec, context)
        if any(isinstance(each, RecurrentSpec) for each in draft.state_specs):
            raise SetupError("a draft model cannot have recurrent layers")
        if rank.device.type == "cuda" and not (draft.supports_graphs or config.enforce_eager):
            raise SetupError("its code does not run in CUDA graphs: add --enforce-eager")
        return ModelDrafter(rank, draft, target.spec.vocab_size, most)
    if not is_eagle3(raw):
        layers = read_layers(raw)
        _require("hidden size", layers.hidden_size, target.spec.hidden_size)
        return EagleDrafter(rank, Eagle1(load, layers, target, context), most)
    head = read_eagle3(raw, target.spec.layers)
    width = raw.get("target_hidden_size") or head.layer.hidden_size
    _require("target's hidden size", width, target.spec.hidden_size)
    return EagleDrafter(rank, Eagle3(load, head, target, context), most)


def _kind(raw: dict[str, Any], load: Loader, config: EngineConfig) -> str:
    if raw.get("model_type") == "mlp_speculator":
        return "mlp"
    # A first EAGLE head's config is that of a whole model, so only its weights give it away.
    unknowable = config.load_format == "dummy" and config.speculate == "eagle"
    return "eagle" if is_eagle3(raw) or load.has("fc.weight") or unknowable else "draft"


def _require(what: str, own: object, wanted: int) -> None:
    if own != wanted:
        raise SetupError(f"its {what} is {own}, and the model's is {wanted}")


def _have_same_tokens(target: Path, draft: Path) -> bool:
    """True if both have one vocabulary, False if that is unknown. Raises SetupError if not."""
    files = [folder / "tokenizer.json" for folder in (target, draft)]
    if not all(file.exists() for file in files):
        return False
    ours, theirs = (json.loads(file.read_bytes())["model"]["vocab"] for file in files)
    if ours != theirs:
        raise SetupError("its tokenizer gives tokens other ids than the model's does")
    return True
