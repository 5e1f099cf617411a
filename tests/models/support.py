"""A tiny random checkpoint of each family, saved by transformers."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.engine.support import generate, random_prompt, request
from tests.services.worker.support import complete, growth, pair
from tests.support.checkpoints import BOS, CONTEXT, EOS, VOCAB_SIZE, save_byte_tokenizer
from tests.support.oracle import reference_logits, reference_model

COMMON = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": 0}
COMMON |= {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
ANY = {"max_position_embeddings": CONTEXT}
GATED = ANY | {"intermediate_size": 96, "num_key_value_heads": 2}
WINDOW = {"sliding_window": 21}
SECOND_LAYER_SLIDES = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
GEMMA = GATED | WINDOW | {"head_dim": 32, "query_pre_attn_scalar": 24}
GEMMA_3 = GEMMA | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 5e4, "factor": 8.0},
    },
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 4.0, 6.0, 8.0, 9.0],
    "partial_rotary_factor": 0.75,
}
HYBRID = GATED | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}

# By model type, and after a space the variant. Each value is far enough from its default to tell.
CONFIGS = {
    "mistral": GATED | WINDOW | {"head_dim": 32},
    "qwen2": GATED | SECOND_LAYER_SLIDES | {"rope_parameters": {"rope_theta": 300.0}},
    "qwen3": GATED | SECOND_LAYER_SLIDES | {"head_dim": 32, "tie_word_embeddings": True},
    "mixtral": GATED | WINDOW | {"num_local_experts": 4},
    "qwen3_moe": GATED
    | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "head_dim": 32}
    | {"mlp_only_layers": [0]},
    "qwen3_moe normalised": GATED
    | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    | {"norm_topk_prob": True, "decoder_sparse_step": 2},
    "phi3": GATED
    | WINDOW
    | {"original_max_position_embeddings": 128, "rope_parameters": LONG_ROPE},
    "granite": GATED
    | {"embedding_multiplier": 3, "residual_multiplier": 0.6, "mlp_bias": True}
    | {"attention_multiplier": 0.1, "logits_scaling": 0.8},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": GEMMA_3,
    "gpt2": ANY,
    "opt": ANY | {"ffn_dim": 96},
    "gpt_neox": ANY
    | {"intermediate_size": 96}
    | {"rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.5}},
    "gpt_neox sequential": ANY
    | {"intermediate_size": 96, "use_parallel_residual": False, "hidden_act": "gelu_fast"},
    "falcon": ANY,
    "falcon 40B": ANY | {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon 11B": ANY
    | {"new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1},
    "falcon sequential": ANY | {"multi_query": False, "parallel_attn": False, "bias": True},
    "bloom": {"hidden_size": 96, "num_attention_heads": 6},
}


def config_of(case, **overrides):
    fields = json.loads(json.dumps(COMMON | CONFIGS[case] | overrides))  # it is changed in place
    return AutoConfig.for_model(case.split()[0], **fields)


def save_random(folder, config):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        # Vectors start as all ones or all zeros, and matrices so small that inputs hardly matter.
        noise = 0.15 * torch.randn_like(parameter)
        parameter.data = parameter.data + noise if parameter.ndim == 1 else noise
    model.save_pretrained(folder)
    save_byte_tokenizer(folder)
    return folder


def edit_json(path, without=(), **changes):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(kept | changes))


def assert_logprobs_match(model, prompt, tokens, values, tolerance=2e-4):
    """The tokens after the prompt are transformers' greedy ones, and the last values are its."""
    # Some releases of transformers default to an attention that leaves Gemma 2's scores uncapped.
    reference_model(str(model)).set_attn_implementation("eager")
    ids = prompt + tokens
    expected = reference_logits(model, ids).log_softmax(-1)[:-1]
    assert tokens == expected[-len(tokens) :].argmax(-1).tolist()
    own = expected[range(len(expected)), ids[1:]][-len(values) :]
    torch.testing.assert_close(torch.tensor(values), own, atol=tolerance, rtol=0)


def assert_matches_transformers(engine, model, length=90):
    """A prompt in chunks, then one that has its prefix, beside a short one that grows."""
    first = random_prompt(length, 0)
    (answer,) = generate(engine, request(first, 6, logprobs=0, prompt_logprobs=0))
    scores = answer.outputs[0].prompt_logprobs + answer.logprobs
    assert_logprobs_match(model, first, answer.tokens, [score.value for score in scores])

    prompts = [first[:70] + random_prompt(length - 70, 1), random_prompt(length - 78, 2)]
    before = engine.load().prefill_tokens
    answers = generate(engine, *(request(prompt, 14, logprobs=0) for prompt in prompts))
    assert engine.load().prefill_tokens - before == sum(map(len, prompts)) - 64
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_logprobs_match(model, prompt, answer.tokens, [s.value for s in answer.logprobs])


def handed_over(model, prompts, degrees, speculate, *flags):
    """Each prompt's first choice, with its `usage`. The decode worker computed none of its KV."""
    flags += ("--speculate", speculate, "--dtype", "float32")
    with pair(model, *(("--tensor-parallel-size", each) for each in degrees), flags) as cluster:
        with growth(cluster, cluster.decode) as grown:
            answers = [complete(cluster, prompt, 20, logprobs=0) for prompt in prompts]
        assert grown["prefill_tokens"] == 0 < grown["kv_bytes_received"]
    return [answer["choices"][0] | {"usage": answer["usage"]} for answer in answers]
