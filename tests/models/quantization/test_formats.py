"""Quantised checkpoints against transformers on the numbers that they stand for."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, FineGrainedFP8Config

from baton.kernels.backend import torch_kernels
from baton.kernels.linear.quantized import dense
from baton.models.layers.loader import Loader
from baton.models.loading.config_files import read_config
from baton.models.loading.hub import fetch_checkpoint
from baton.models.loading.sources import CheckpointWeights
from baton.models.parallel import Shard
from baton.models.quantization.formats import read_quantization
from baton.models.registry import load_spec
from baton.proto.errors import SetupError
from tests.engine.support import generate, make_engine, random_prompt, request
from tests.models.quantization.formats import (
    AWQ,
    FORMATS,
    GPTQ,
    awq,
    compressed,
    eight_bits,
    fp8_blocks,
    packed,
    write,
)
from tests.models.quantization.makers import MAKERS, REAL
from tests.models.support import assert_logprobs_match, edit_json, handed_over
from tests.support.checkpoints import SMOL_135M, save_tiny_llama
from tests.support.oracle import forget_reference, reference_logits

PROMPT = random_prompt(40, 0)
AT_LOAD = {"quantization": "fp8"}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("llama"), attention_bias=True)


def assert_matches(model, plain, **settings):
    (answer,) = generate(make_engine(model, **settings), request(PROMPT, 4, logprobs=0))
    assert_logprobs_match(plain, PROMPT, answer.tokens, [s.value for s in answer.logprobs])


@pytest.mark.parametrize("name", FORMATS)
def test_each_format(llama, tmp_path, name):
    assert_matches(*write(llama, tmp_path, *FORMATS[name]))


@pytest.mark.parametrize(
    ("case", "name"),
    [("mixtral", "awq"), ("qwen3_moe", "gptq"), ("phi3", "fp8 by block"), ("gpt_neox", "int8")],
)
def test_experts_and_fused_or_reordered_rows(saved, tmp_path, case, name):
    assert_matches(*write(saved(case), tmp_path, *FORMATS[name]))


@pytest.mark.parametrize("symmetric", [False, True])
def test_awq_as_gptqmodel_saves_it(llama, tmp_path, symmetric):
    config = {"bits": 4, "group_size": 32, "desc_act": False, "lm_head": False}
    config |= dict.fromkeys(("method", "quant_method"), "awq")
    config |= dict.fromkeys(("format", "checkpoint_format", "version"), "gemm")
    config |= {"pack_dtype": "int32", "zero_point": not symmetric, "dynamic": {"-:lm_head": {}}}
    config |= {"meta": {"quantizer": ["gptqmodel:7.0.0"], "fallback": {"strategy": "rtn"}}}

    def writer(module, weight):
        if symmetric:  # a range that is even about 0, in each group, gives zero points of 8
            weight = weight.clamp(-0.4, 0.35)
            weight[:, ::32], weight[:, 1::32] = -0.4, 0.35
        return awq(module, weight)

    assert_matches(*write(llama, tmp_path, config, writer))


@pytest.mark.parametrize("name", ["awq", "gptq", "int8", "fp8 by block"])
def test_keys_that_only_record_how_it_was_made_are_ignored(name):
    def read(config):
        return read_quantization({"quantization_config": config})

    notes = {"transformers_version": "5.0", "calibration": {"samples": 128}, "iters": 200}
    assert read(FORMATS[name][0] | notes) == read(FORMATS[name][0])


def test_matrices_that_were_stored_transposed(saved, tmp_path):
    assert_matches(*write(saved("gpt2"), tmp_path, *FORMATS["gptq"], transposed=True))


def test_modules_that_are_left_out_or_differ_and_a_quantised_head(llama, tmp_path):
    config = FORMATS["w4a16"][0]
    groups = config["config_groups"] | {"group_1": {"weights": {"type": "float"}}}

    def writer(module, weight):
        return (packed if module.endswith(("q_proj", "up_proj")) else eight_bits)(module, weight)

    modules = r"lm_head|.*\.(q|v|gate|up)_proj"
    assert_matches(*write(llama, tmp_path, config | {"config_groups": groups}, writer, modules))


def test_fp8_at_load_is_fp8_by_channel_and_has_its_own_fingerprint(saved, tmp_path):
    model = saved("mixtral")
    assert_matches(model, write(model, tmp_path, {}, eight_bits)[1], **AT_LOAD)
    assert len({make_engine(model, **flag).model.fingerprint for flag in ({}, AT_LOAD)}) == 2


@pytest.mark.parametrize("name", [*FORMATS, None])
def test_a_slice_may_cut_through_words_and_groups(llama, tmp_path, name):
    folder, plain = write(llama, tmp_path, *FORMATS[name or "fp8 by channel"])
    folder, module = folder if name else llama, "model.layers.1.mlp.down_proj"
    load = Loader(
        *(CheckpointWeights(folder, torch.device("cpu"), torch.float32), torch_kernels(), Shard()),
        quantization=read_quantization(read_config(folder), "fp8"),
    )
    whole, rows = load_file(plain / "model.safetensors")[f"{module}.weight"], [29, 3, 4, 50]
    assert torch.equal(dense((load / module).matrix(64, 128, rows)), whole[rows])
    part = (load / module).matrix(64, 128, range(64), range(43, 85))
    assert torch.equal(dense(part), whole[:, 43:85])


def test_a_quantised_draft(llama, tmp_path):
    model, plain = write(llama, tmp_path, *FORMATS["gptq"])
    engine = make_engine(plain, speculate="draft", draft_model=str(model))
    generate(engine, request(PROMPT, 12))
    assert engine.load().accepted_tokens >= 8


@pytest.mark.parametrize("name", ["gptq", "int8", "fp8 by block"])
def test_random_weights_are_quantised_as_the_config_says(llama, tmp_path, name):
    def first_logprob(model):
        (answer,) = generate(
            make_engine(model, load_format="dummy"), request(PROMPT, 1, logprobs=0)
        )
        return answer.logprobs[0].value

    edit_json(
        shutil.copytree(llama, tmp_path / "m") / "config.json", quantization_config=FORMATS[name][0]
    )
    assert 0 < abs(first_logprob(tmp_path / "m") - first_logprob(llama)) < 0.5
    assert load_spec(tmp_path / "m").weight_bytes() < 0.7 * load_spec(llama).weight_bytes()


INT8 = FORMATS["int8"][0]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ("awq", "quantization_config is not a JSON object"),
        ({"quant_method": "hqq"}, "quant_method 'hqq'"),
        (AWQ | {"version": "gemv"}, "version 'gemv'"),
        (AWQ | {"adapter": {"name": "lora", "rank": 64}}, "adapter"),
        (AWQ | {"dynamic": {"+:.*down_proj": {"group_size": 64}}}, "dynamic"),
        ({"quant_method": "awq", "w_bit": 3}, "bits 3"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (AWQ | {"backend": "llm-awq"}, "backend 'llm-awq'"),
        (GPTQ | {"bits": 3}, "bits 3 in quantization_config is not supported, only 4, 8"),
        (GPTQ | {"group_size": "128"}, "group_size '128'"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format True"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "dynamic"),
        (GPTQ | {"rotation": "hadamard"}, "rotation 'hadamard'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        (INT8 | {"format": "mxfp8-quantized"}, "format 'mxfp8-quantized'"),
        (INT8 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (INT8 | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (compressed("pack-quantized", num_bits=2), "num_bits 2 in the weights of group_0"),
        (compressed("float-quantized", type="float", strategy="tensor_group"), "tensor_group"),
    ],
)
def test_other_configs_are_refused_by_name(llama, tmp_path, config, named):
    edit_json(tmp_path / shutil.copy(llama / "config.json", tmp_path), quantization_config=config)
    with pytest.raises(SetupError, match=named):
        load_spec(tmp_path)


Q = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("name", "config", "change", "named"),
    [
        ("awq", None, {}, "q_proj.qweight, but config.json does not say"),
        ("awq", GPTQ, {}, r"qweight .* is \[64, 8\], not \[8, 64\]"),
        ("awq", AWQ, {"model.layers.0.mlp.act.scales": torch.ones(128)}, "scaled activations"),
        ("gptq", GPTQ, {f"{Q}.g_idx": torch.arange(64)}, "a group that has no scales"),
        ("int8", INT8, {f"{Q}.weight_scale": None}, "is torch.int8, and there are no scales"),
        ("int8", INT8, {f"{Q}.weight_scale": torch.ones(64, 2)}, "fits no scheme"),
        ("int8", INT8, {f"{Q}.weight": torch.ones(64, 64).to(torch.float8_e5m2)}, "e5m2"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(llama, tmp_path, name, config, change, named):
    model, _ = write(llama, tmp_path, config, FORMATS[name][1])
    tensors = load_file(model / "model.safetensors") | change
    save_file({k: v for k, v in tensors.items() if v is not None}, model / "model.safetensors")
    with pytest.raises(SetupError, match=named):
        make_engine(model)


def test_experts_that_differ_are_refused_by_name(saved, tmp_path):
    model, _ = write(saved("mixtral"), tmp_path, *FORMATS["awq"], r".*experts\.[012]\.w\d")
    with pytest.raises(SetupError, match="experts are not all quantised to the same type"):
        make_engine(model)


@pytest.mark.slow
def test_transformers_reads_fp8_blocks_as_they_are_written_here(llama, tmp_path):
    model, plain = write(llama, tmp_path, *fp8_blocks(16, 32))
    config = FineGrainedFP8Config(weight_block_size=(16, 32), dequantize=True)
    read = AutoModelForCausalLM.from_pretrained(model, dtype="float32", quantization_config=config)
    expected = reference_logits(plain, PROMPT)
    torch.testing.assert_close(read(torch.tensor([PROMPT])).logits[0], expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("maker", MAKERS)
def test_what_each_maker_writes(tmp_path, maker):
    source = save_tiny_llama(tmp_path / "source", hidden_size=192, intermediate_size=320)
    assert_matches(*MAKERS[maker](source, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "name", "flags"),
    [
        ("mixtral", "gptq", ()),
        ("qwen3_moe", "awq", ("--enable-expert-parallel",)),
        ("mixtral", "nvfp4", ()),
        ("phi3", None, ("--quantization", "fp8")),
    ],
)
def test_random_weights_from_two_ranks_to_three(saved, tmp_path, case, name, flags):
    config, writer = FORMATS[name or "fp8 by channel"]
    model, plain = write(saved(case), tmp_path, config, writer)
    (choice,) = handed_over(model if name else saved(case), [PROMPT], (2, 3), "off", *flags)
    assert_logprobs_match(plain, PROMPT, choice["token_ids"], choice["logprobs"]["token_logprobs"])


@pytest.mark.slow
@pytest.mark.timeout(900)  # GPTQ goes column by column
@pytest.mark.parametrize("name", REAL)
def test_real_weights_from_one_rank_to_two(tmp_path, name):
    source = fetch_checkpoint(SMOL_135M, weights=True).folder
    model, plain = REAL[name](source, tmp_path)
    prompt = AutoTokenizer.from_pretrained(source).encode("A relay team passes a baton. " * 4)
    (choice,) = handed_over(model, [prompt], (1, 2), "off")
    assert_logprobs_match(plain, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
    forget_reference(plain)
    shutil.rmtree(tmp_path)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("case", "name"),
    [("qwen2", name) for name in ("gptq", "int8", "nf4", "nvfp4")]
    + [("mixtral", "gptq"), ("mixtral", "nf4"), ("qwen3_moe", "fp8 by block")],
)
def test_in_cuda_graphs(saved, tmp_path, case, name):
    """In float16, since only 16-bit types stay packed."""
    model, plain = write(saved(case), tmp_path, *FORMATS[name])
    engine = make_engine(model, device="cuda", dtype="float16", max_num_seqs=4, num_blocks=64)
    (answer,) = generate(engine, request(PROMPT, 24, logprobs=0))
    assert engine.model.runner.rank.graphs.buckets
    expected = reference_logits(plain, PROMPT + answer.tokens).log_softmax(-1)[len(PROMPT) - 1 :]
    errors = torch.tensor([s.value for s in answer.logprobs]) - expected[range(24), answer.tokens]
    assert errors.abs().mean() < 0.01
