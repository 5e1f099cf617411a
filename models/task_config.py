"""What a checkpoint's files say about its task. The launcher and the gateway read it: no torch.

The files are config.json, with vLLM's keys, and those of sentence-transformers.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from baton.models.families.encoders import encoder_family
from baton.models.loading.config_files import read_config
from baton.models.loading.hub import list_modules
from baton.proto.errors import SetupError
from baton.proto.sampling import Task

Activation = Literal["softmax", "sigmoid", "identity"]

_BARE_MODEL = re.compile(r"(?<!LMHead)(?<!ChatGLM)Model$")
_File = TypeVar("_File")


@dataclass(frozen=True, kw_only=True)
class TaskConfig:
    task: Task = "generate"  # the one that the checkpoint was made for

    # For classifiers.
    labels: tuple[str, ...] = ()
    activation: Activation = "softmax"
    # A reranker that answers in a word has one or two, as texts or ids. Its score is the logit of
    # the last, minus that of any first.
    score_tokens: tuple[str | int, ...] = ()
    is_qwen3_reranker: bool = False
    padding_id: int | None = None

    # For embeddings.
    normalizes: bool = True
    is_matryoshka: bool = False
    matryoshka_dimensions: tuple[int, ...] = ()
    pools_prompt: bool = True  # False if a named prompt's tokens are left out of the pooling

    # How a text is prepared.
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    max_seq_length: int | None = None
    lowers_case: bool = False


class _Model(Struct):
    architectures: list[str] | None = None
    is_matryoshka: bool | None = None
    matryoshka_dimensions: tuple[int, ...] | None = None
    classifier_from_token: tuple[str, ...] | None = None


class _Classifier(Struct):
    id2label: dict[int, str] | None = None
    num_labels: int | None = None
    problem_type: str | None = None
    pad_token_id: int | None = None
    is_original_qwen3_reranker: bool = False
    sentence_transformers: dict[str, Any] = {}
    sbert_ce_default_activation_function: str | None = None


class _SentenceModel(Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    activation_fn: str | None = None


class _Transformer(Struct):
    max_seq_length: int | None = None
    do_lower_case: bool = False


class _Pooling(Struct):
    include_prompt: bool = True


class _LogitScore(Struct):
    true_token_id: int
    false_token_id: int | None = None


def read_task_config(folder: Path) -> TaskConfig:
    model, modules = _read(folder, "config.json", _Model), list_modules(folder)
    sentences = _read(folder, "config_sentence_transformers.json", _SentenceModel)
    transformer = _read(folder, "sentence_bert_config.json", _Transformer)
    paths, (architecture, *_) = dict(modules), model.architectures or [""]
    pooling = _read(folder, f"{paths.get('Pooling', '1_Pooling')}/config.json", _Pooling)

    tokens: tuple[str | int, ...] = model.classifier_from_token or ()
    if "LogitScore" in paths:
        score = _read(folder, f"{paths['LogitScore']}/config.json", _LogitScore)
        tokens = tuple(t for t in (score.false_token_id, score.true_token_id) if t is not None)
    if len(tokens) > 2:
        raise SetupError("classifier_from_token may have two tokens at most")

    task: Task = "generate"
    if tokens or architecture.endswith("ForSequenceClassification"):
        task = "classify"
    elif architecture.endswith("ForTokenClassification"):
        task = "token_classify"
    elif modules or _BARE_MODEL.search(architecture) or encoder_family(read_config(folder)):
        task = "embed"
    prompts = {name: text or "" for name, text in (sentences.prompts or {}).items()}
    if (default := sentences.default_prompt_name) and default not in prompts:
        raise SetupError(f"{folder} has no prompt {default!r}, its default_prompt_name")
    return TaskConfig(
        task=task,
        **(_classifier(folder, sentences, tokens) if task.endswith("classify") else {}),
        normalizes=not modules or modules[-1][0] == "Normalize",
        is_matryoshka=bool(model.is_matryoshka or model.matryoshka_dimensions),
        matryoshka_dimensions=model.matryoshka_dimensions or (),
        pools_prompt=pooling.include_prompt,
        prompts=prompts,
        default_prompt_name=default,
        max_seq_length=transformer.max_seq_length,
        lowers_case=transformer.do_lower_case,
    )


def _classifier(
    folder: Path, sentences: _SentenceModel, tokens: tuple[str | int, ...]
) -> dict[str, Any]:
    """The fields of a `TaskConfig` that only a classifier has."""
    config = _read(folder, "config.json", _Classifier)
    named = {} if tokens else config.id2label or {}
    count = 1 if tokens else len(named) or config.num_labels or 2
    function = (
        sentences.activation_fn
        or config.sentence_transformers.get("activation_fn")
        or config.sbert_ce_default_activation_function
    )
    activation: Activation = "softmax"
    if config.problem_type == "regression" or (count == 1 and str(function).endswith("Identity")):
        activation = "identity"
    elif count == 1 or config.problem_type == "multi_label_classification":
        activation = "sigmoid"
    return {
        "labels": tuple(named.get(index, f"LABEL_{index}") for index in range(count)),
        "activation": activation,
        "score_tokens": tokens,
        "is_qwen3_reranker": config.is_original_qwen3_reranker,
        "padding_id": None if tokens else config.pad_token_id,
    }


def _read(folder: Path, name: str, kind: type[_File]) -> _File:
    """A JSON file as `kind`. One that is absent counts as empty, except for config.json."""
    is_there = name == "config.json" or (folder / name).exists()
    try:
        return msgspec.convert(read_config(folder, name) if is_there else {}, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise SetupError(f"cannot use {folder / name}: {error}") from error
