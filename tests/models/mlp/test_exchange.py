"""Replicas that share experts answer as transformers does, whatever the others are doing."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from baton.engine.config import EngineConfig
from baton.engine.execution.graphs import Graphs, bucket_sizes, prompt_bucket_sizes
from baton.kernels import backend
from baton.kernels.backend import torch_kernels
from baton.kernels.experts.moe import Experts
from baton.kernels.experts.routing import Router
from baton.models import exchange
from baton.models.dispatch import AllToAll
from baton.models.parallel import Shard
from baton.proto.control import Generate
from baton.proto.errors import SetupError
from tests.engine.media.test_pool import prepared
from tests.engine.mtp_heads import PROMPTS, REPLY, MtpCheckpoint
from tests.engine.support import Answer, generate, make_engine, random_prompt, request
from tests.models.lora.adapters import save_adapter
from tests.models.lora.test_lora import check
from tests.models.quantization.test_formats import FORMATS, write
from tests.models.support import assert_logprobs_match
from tests.models.towers.support import picture, reference_answer
from tests.support.oracle import reference_model
from tests.support.replicas import Replicas

slow = pytest.mark.slow
# Prompts of several chunks beside decodes; one short request; and nothing at all.
LOADS = [
    [(random_prompt(length, length), 14) for length in (100, 7, 60, 1, 33)],
    [(random_prompt(3, 0), 4)],
    [],
]


def serve_and_compare(replicas, model, loads=LOADS, **params):
    def work(load):
        requests = [request(prompt, length, logprobs=0, **params) for prompt, length in load]
        return lambda engine: generate(engine, *requests)

    loads = loads[: len(replicas.engines)]
    for load, answers in zip(loads, replicas.run(*map(work, loads)), strict=True):
        for (prompt, _), answer in zip(load, answers, strict=True):
            scores = (answer.outputs[0].prompt_logprobs or []) + answer.logprobs
            assert_logprobs_match(model, prompt, answer.tokens, [each.value for each in scores])


@pytest.fixture
def graphs_run(monkeypatch):
    """Pads steps as for CUDA graphs. Gives, by rank, the graph that each forward pass would be."""
    seen = {}

    def stage(graphs, function):
        def run(batch, *tensors):
            if getattr(function, "__name__", "") == "_forward":
                kind = batch.bucket, batch.adapters is None, batch.has_mrope
                seen.setdefault(graphs, []).append(batch.bucket and kind)
            return function(batch, *tensors)

        return run

    def pad(replicas):
        for runner in replicas.runners:
            graphs = runner.rank.graphs
            graphs.buckets, graphs.prompt_buckets = bucket_sizes(16), prompt_bucket_sizes(32)
        seen.clear()
        return seen

    monkeypatch.setattr(Graphs, "stage", stage)
    return pad


@pytest.mark.parametrize(
    ("case", "count", "tp"),
    [
        ("deepseek_v3", 3, 1),  # 8 experts
        ("qwen3_moe", 2, 2),  # 7
        *(
            pytest.param(case, 2, 2, marks=slow)
            for case in ("gpt_oss", "llama4_text", "qwen3_next", "nemotron_h", "deepseek_v32")
        ),
        pytest.param("gemma4_text experts", 3, 1, marks=slow),
    ],
)
def test_uneven_load_eagerly_and_in_graphs(saved, graphs_run, monkeypatch, case, count, tp):
    monkeypatch.setattr(exchange, "_MIXED_AT_ONCE", 20)
    replicas = Replicas(model := saved(case), count, tp, enable_prefix_caching=False)
    serve_and_compare(replicas, model, prompt_logprobs=0)
    assert any(not plan.spans[0].is_prompt for plan in replicas.ranks[0].plans)

    seen = graphs_run(replicas)
    serve_and_compare(replicas, model, LOADS[:count][::-1])
    first, *others = seen.values()
    assert others == [first] * (count * tp - 1)  # NCCL needs that
    assert {kind and bool(kind[0].chunks) for kind in first} == {None, False, True}


def test_runs_of_steps_follow_the_graph_of_a_replica_that_changes(saved, graphs_run):
    replicas = Replicas(model := saved("qwen3_moe"), 2, decode_steps=8)
    graphs_run(replicas)
    shrinking = [(random_prompt(2, length), length) for length in (2, 4, 6, 9, 11)]
    serve_and_compare(replicas, model, [[(random_prompt(5, 0), 20)], shrinking])
    assert len({plan.graphs for plan in replicas.ranks[0].plans}) > 3


def test_each_experts_tokens_are_counted_without_padding(saved, graphs_run):
    replicas, prompt = Replicas(model := saved("qwen3_moe"), 2), random_prompt(21, 0)
    graphs_run(replicas)
    replicas.run(lambda engine: generate(engine, request(prompt, 1)), lambda engine: None)
    (logits,) = reference_model(str(model))(
        torch.tensor([prompt]), output_router_logits=True
    ).router_logits
    expected = logits.topk(3).indices.flatten().bincount(minlength=7).tolist()
    assert [engine.load().expert_tokens for engine in replicas.engines] == [expected, [0] * 7]
    assert [len(ranks.plans) for ranks in replicas.ranks] == [1, 1]


def test_the_warm_up_makes_experts_work_on_every_size_of_tile(saved, monkeypatch):
    calls, usual = [], backend.cpu_kernels()

    def mix_experts(x, choices, experts, adapters):
        own = choices.experts - experts.first
        has_work = bool(((own >= 0) & (own < experts.down.shape[0])).any())
        calls.append((experts.first, len(x), has_work))
        return usual.mix_experts(x, choices, experts, adapters)

    monkeypatch.setattr(backend, "cpu_kernels", lambda: replace(usual, mix_experts=mix_experts))
    Replicas(saved("qwen3_moe"), 2)  # a rank receives up to 2 x 48 tokens
    for first in (0, 3):
        assert {size for at, size, _ in calls if at == first} >= {1, 2, 4, 8, 16, 32, 64, 96}
        assert any(has_work for at, _, has_work in calls if at == first)


def test_replicas_record_graphs_only_over_nccl(saved, monkeypatch):
    """On a shared card they use Gloo, even where each has one rank and so no all-reduce."""
    rank = Replicas(saved("qwen3_moe"), 2).runners[0].rank
    for name in ("gloo", "nccl"):
        monkeypatch.setattr(torch.distributed, "get_backend", lambda *_, name=name: name)
        assert rank.supports_graphs == (name == "nccl")


@slow
def test_each_replica_drafts_with_its_own_mtp_head(tmp_path, graphs_run):
    model = MtpCheckpoint(tmp_path, "deepseek_v3").folder
    replicas = Replicas(model, 2, 2, speculate="mtp", draft_tokens=3)
    loads = [[(prompt, REPLY) for prompt in PROMPTS[:2]], [(PROMPTS[2], REPLY // 2)]]
    serve_and_compare(replicas, model, loads)
    graphs_run(replicas)
    serve_and_compare(replicas, model, loads[::-1])
    assert all(engine.load().accepted_tokens > 10 for engine in replicas.engines)


@slow
def test_a_picture_on_one_replica_puts_all_in_the_graph_for_mrope(vision_model, graphs_run):
    replicas = Replicas(folder := vision_model("qwen3_vl_moe"), 2)
    seen, chats = graphs_run(replicas), [[[picture(0), "What is it?"]], [["No picture"]]]

    def work(turns, engine):
        (tokens, media), answer = prepared(folder, turns), Answer()
        job = Generate(job=0, media=media.items, **request(tokens, 12, logprobs=0))
        engine.submit(engine.sequence_for(job, media.inputs))
        while (outputs := engine.step()) is not None:
            list(map(answer.add, outputs))
        return answer

    expected = [reference_answer(folder, turns, 12) for turns in chats]
    answers = replicas.run(*(partial(work, turns) for turns in chats))
    for (_, tokens, values), answer in zip(expected, answers, strict=True):
        assert answer.tokens == tokens
        assert [each.value for each in answer.logprobs] == pytest.approx(values, abs=2e-4)
    first, second = seen.values()
    assert first == second
    assert any(first)


@slow
def test_an_adapter_on_one_replica_and_steered_steps_on_another(saved, tmp_path, graphs_run):
    replicas = Replicas(model := saved("qwen3_moe"), 2, enable_lora=True)
    adapter = save_adapter(model, tmp_path, target_modules=["q_proj", "o_proj"])
    steered = request(random_prompt(9, 0), 30, temperature=1, typical_p=0.5, seed=3)
    (expected,), seen = generate(make_engine(model), steered), graphs_run(replicas)
    _, (answer,) = replicas.run(
        lambda engine: check(engine, model, [adapter], [random_prompt(20, 1)], 8),
        lambda engine: generate(engine, steered),
    )
    assert answer.tokens == expected.tokens
    first, second = seen.values()
    assert first == second
    assert {bool(kind) for kind in first} == {False, True}


@slow
def test_quantised_experts(saved, tmp_path):
    model, plain = write(saved("qwen3_moe"), tmp_path, *FORMATS["awq"])
    serve_and_compare(Replicas(model, 3), plain)


def test_a_dense_model_needs_no_lockstep(tiny_model):
    assert [each.rank.exchange for each in Replicas(tiny_model, 2).runners] == [None, None]


def test_what_cannot_combine_is_refused(saved):
    with pytest.raises(SetupError, match="6 ranks are too many for 5 experts"):
        Replicas(saved("qwen3_moe normalised"), 3, 2)
    with pytest.raises(SetupError, match="transformers' code"):
        Replicas(saved("mixtral"), 2, model_impl="transformers")
    shared = {"data_parallel_size": 2, "enable_expert_parallel": True}
    for name, value in (("pipeline_parallel_size", 2), ("enable_expert_lora", True)):
        with pytest.raises(SetupError, match=f"--{name.replace('_', '-')} does not work"):
            EngineConfig(**shared, **{name: value})


def test_a_pass_of_a_graph_reads_nothing_back(monkeypatch):
    """Tensors on the meta device have no values, so whatever waits for a device fails there."""
    monkeypatch.setattr(torch.distributed, "all_to_all_single", lambda *_: None)
    kernels = replace(torch_kernels(), mix_experts=lambda x, *_: x)  # Triton's is tested apart
    dispatcher, meta = AllToAll(SimpleNamespace(size=lambda: 4)), torch.device("meta")
    shared = exchange.ExpertExchange(Shard.of_process(3, 2, 1, 2), dispatcher, meta)
    experts = Experts(None, None, shared.add_layer(7).start, Router(3, True))
    x, logits = torch.empty(5, 64, dtype=torch.bfloat16, device=meta), torch.empty(5, 7).to(meta)

    shared.begin_pass(x[:, 0].bool(), is_even=True)
    mixed = shared.mix(kernels, x, logits, experts)
    assert (mixed.shape, mixed.dtype) == (x.shape, x.dtype)
    shared.begin_pass(x[:, 0].bool(), is_even=False)
    with pytest.raises(NotImplementedError, match="meta"):
        shared.mix(kernels, x, logits, experts)
