"""Works out which tasks a checkpoint has, and loads a head for each but generation."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.elementwise.activation import FUNCTIONS
from baton.models.encoder_spec import ClassifierSpec, EncoderSpec
from baton.models.families.encoder_decoder import EncoderDecoderSpec
from baton.models.heads.pooling import Layer, PoolingHead, PoolingMode
from baton.models.heads.sentence_modules import OpenWeights, load_modules
from baton.models.layers.loader import Loader
from baton.models.loading.hub import list_modules
from baton.models.loading.tokenizer import load_tokenizer
from baton.models.model import Model
from baton.models.spec import ModelSpec
from baton.models.task_config import TaskConfig, read_task_config
from baton.proto.errors import SetupError
from baton.proto.sampling import Task, missing_task


@dataclass
class TaskHeads:
    """A model's tasks and pooling heads. Every rank of the last stage holds the heads whole."""

    generates: bool = False
    pooling: dict[Task, PoolingHead] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)  # why it lacks a task that one expects
    identity: list[str] = field(default_factory=list)  # what decides vectors, beside the checkpoint

    @property
    def tasks(self) -> tuple[Task, ...]:
        return ("generate", *self.pooling) if self.generates else tuple(self.pooling)

    def check(self, task: Task) -> None:
        if task not in self.tasks:
            raise ValueError(missing_task(task, self.tasks, self.refusals))


def load_heads(
    folder: Path, spec: ModelSpec, load: Loader, open_weights: OpenWeights, decoder: Model | None
) -> TaskHeads:
    """Loads the heads of a checkpoint's tasks, and raises SetupError if it has no task at all.

    `decoder` is None for an encoder.
    """
    config, heads = read_task_config(folder), TaskHeads()
    is_classifier = config.task in ("classify", "token_classify")
    if isinstance(spec, EncoderDecoderSpec):
        if is_classifier or not (decoder and decoder.generates):
            raise SetupError("an encoder-decoder is only supported with a head that generates text")
        return TaskHeads(generates=True)
    if decoder and decoder.generates and (config.score_tokens or not is_classifier):
        heads.generates = True
    elif decoder and not is_classifier:
        heads.refusals["generate"] = "its checkpoint has no output head"

    if config.score_tokens:
        if not (decoder and decoder.generates):
            raise SetupError("a score from tokens' logits needs a decoder with an output head")
        ids = [_token_id(folder, token, spec.vocab_size) for token in config.score_tokens]
        layer = partial(_log_odds, decoder, load.weights.dtype, ids)
        heads.pooling["classify"] = PoolingHead(["lasttoken"], [layer])
        heads.identity.append(f"logits {ids}")
    elif is_classifier:
        heads.pooling = _classifiers(load.float32, spec, config)
    else:
        embed = PoolingHead(["lasttoken" if decoder else "cls"])
        try:
            if modules := list_modules(folder):
                embed, heads.identity = load_modules(
                    folder, modules, spec.hidden_size, open_weights
                )
            heads.pooling = {"embed": embed, "token_embed": PoolingHead()}
        except SetupError as error:
            heads.refusals["embed"] = f"its modules.json cannot be followed: {error}"
    if not heads.tasks:
        raise SetupError(f"the model has no task, since {heads.refusals['embed']}")
    return heads


def _classifiers(load: Loader, spec: ModelSpec, config: TaskConfig) -> dict[Task, PoolingHead]:
    labels, by_token = len(config.labels), config.task == "token_classify"
    if not isinstance(spec, EncoderSpec):
        score = load.find(("score", "classifier"), "weight")
        layers = [_linear(score, labels, spec.hidden_size, score.has("bias"))]
        # A decoder's state at any token is that of a text that ends there, as rewards need.
        each: dict[Task, PoolingHead] = {"token_classify": PoolingHead([], layers)}
        return each if by_token else {"classify": PoolingHead(["lasttoken"], layers), **each}
    classifier = spec.token_classifier if by_token else spec.sequence_classifier
    modes: list[PoolingMode] = [] if by_token else ["mean" if classifier.averages else "cls"]
    return {config.task: PoolingHead(modes, _encoder_layers(load, spec, classifier, labels))}


def _encoder_layers(
    load: Loader, spec: EncoderSpec, classifier: ClassifierSpec, labels: int
) -> list[Layer]:
    hidden, layers = spec.hidden_size, list[Layer]()
    if classifier.dense:
        layers.append(_linear(load / classifier.dense, hidden, hidden, classifier.dense_bias))
        layers.append({"tanh": torch.tanh, **FUNCTIONS}[classifier.activation])
    if classifier.norm:
        gain = (load / classifier.norm).read("weight", (hidden,))
        has_bias = spec.norm.kind == "layer"
        bias = (load / classifier.norm).read("bias", (hidden,)) if has_bias else None
        layers.append(lambda x: F.layer_norm(x, (hidden,), gain, bias, spec.norm.eps))
    return [*layers, _linear(load / classifier.output, labels, hidden, True)]


def _linear(load: Loader, outputs: int, inputs: int, has_bias: bool) -> Layer:
    bias = load.read("bias", (outputs,)) if has_bias else None
    return partial(F.linear, weight=load.read("weight", (outputs, inputs)), bias=bias)


def _log_odds(decoder: Model, dtype: torch.dtype, ids: list[int], states: Tensor) -> Tensor:
    logits = decoder.unembed(states.to(dtype))
    *against, chosen = (logits[:, token, None].to(torch.float32, copy=True) for token in ids)
    return chosen - against[0] if against else chosen


def _token_id(folder: Path, token: str | int, vocab_size: int) -> int:
    if isinstance(token, str):
        found = load_tokenizer(folder).backend_tokenizer.token_to_id(token)
    else:
        found = token
    if found is None or not 0 <= found < vocab_size:
        raise SetupError(f"the model scores by the token {token!r}, which its vocabulary lacks")
    return int(found)
