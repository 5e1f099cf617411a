"""The sampler against the logits processors of `transformers`."""

import random
from collections import Counter

import pytest
import torch
from transformers.generation import logits_process as hf

from baton.kernels.sampling.noise import gumbel
from baton.kernels.sampling.sample import sample as torch_sample
from tests.kernels.support import DEVICE, ints, make_rows, make_samples, randn

FILTERS = [
    {"temperature": 0.7},
    {"temperature": 1.5, "top_k": 7},
    {"temperature": 1.0, "top_p": 0.6},
    {"temperature": 2.0, "min_p": 0.2},
    {"temperature": 3.0, "top_k": 20, "top_p": 0.8, "min_p": 0.05},
]


def warp(scores, temperature, top_k=0, top_p=1.0, min_p=0.0):
    scores = hf.TemperatureLogitsWarper(temperature)(None, scores[None])
    if top_k:
        scores = hf.TopKLogitsWarper(top_k)(None, scores)
    if top_p < 1:
        scores = hf.TopPLogitsWarper(top_p)(None, scores)
    return hf.MinPLogitsWarper(min_p)(None, scores)[0]


def adjust(scores, rows, row, position):
    """Bias, early stops and penalties, a token at a time."""
    scores, history = scores.double(), rows.tokens[row, :position]
    for at in range(rows.num_biases[row]):
        scores[rows.bias_ids[row, at]] += rows.bias_values[row, at]
    if position < rows.min_length[row]:
        scores[[stop for stop in rows.stop_ids[row].tolist() if stop >= 0]] = -torch.inf
    repeat = hf.RepetitionPenaltyLogitsProcessor(rows.repetition_penalty[row].item())
    scores = repeat(history[None].long(), scores[None])[0]
    for token, times in Counter(history[rows.prompt_length[row] :].tolist()).items():
        scores[token] -= times * rows.frequency_penalty[row] + rows.presence_penalty[row]
    return scores


def varied_batch(count, vocab, context=1100):
    """Each row has its own settings, and its favourite tokens are those that they touch."""
    rng, logits = random.Random(count), randn(count, vocab) * 2
    rows, filters = make_rows(count, context), []
    for row in range(count):
        favourites = logits[row].topk(12).indices.tolist()
        filters.append([{"temperature": 0.0}, *FILTERS][row % 6])
        length = rng.choice([6, 20, context])
        settings = filters[-1] | {
            "length": length,
            "prompt_length": length - rng.choice([0, 5]),
            "min_length": rng.choice([0, length, length + 1]),
            "seed_low": rng.randrange(-(2**31), 2**31),
            "seed_high": rng.randrange(-(2**31), 2**31),
            "repetition_penalty": rng.choice([1, 1, 0.8, 1.4]),
            "presence_penalty": rng.choice([0, 0, -1, 1.5]),
            "frequency_penalty": rng.choice([0, 0, -0.5, 0.7]),
            "num_biases": rng.choice([0, 3]),
        }
        for name, value in settings.items():
            getattr(rows, name)[row] = value
        rows.tokens[row] = torch.randint(vocab, rows.tokens[row].shape)
        rows.tokens[row, length - 6 : length + 3] = ints(rng.choices(favourites[:6], k=9))
        rows.stop_ids[row, :2] = ints(favourites[:2])
        rows.bias_ids[row], rows.bias_values[row] = ints(rng.sample(favourites, 8)), randn(8) * 3
    order = rng.sample(range(count), count)
    samples = make_samples(order, rng.choices([0, 0, 2], k=count), rng.choices([0, 9], k=count))
    return logits[order], rows, samples, filters


@pytest.mark.parametrize(("count", "vocab"), [(60, 203), (18, 9001)])
def test_draws_the_highest_noisy_score_that_transformers_keeps(kernels, count, vocab):
    logits, rows, samples, filters = varied_batch(count, vocab)
    positions, seeds = rows.length[samples.rows] + samples.offsets, (rows.seed_low, rows.seed_high)
    noise = gumbel(*(seed[samples.rows] for seed in seeds), samples.choices, positions, vocab)
    expected, untouched = [], logits.clone()
    for index, row in enumerate(samples.rows.tolist()):
        scores = adjust(logits[index], rows, row, int(positions[index]))
        if filters[row]["temperature"]:
            scores = warp(scores, **filters[row]) + noise[index]
        expected.append(int(scores.argmax()))
    assert kernels.sample(logits, rows, samples).tolist() == expected
    assert torch.equal(logits, untouched)


def test_processed_logits_are_those_of_transformers(kernels):
    logits, rows, samples, filters = varied_batch(18, 4200)
    positions = rows.length[samples.rows] + samples.offsets
    processed = kernels.processed_logits(logits, rows, samples)
    for index, row in enumerate(samples.rows.tolist()):
        scores = adjust(logits[index], rows, row, int(positions[index]))
        if filters[row]["temperature"]:
            scores = warp(scores, **filters[row])
        torch.testing.assert_close(processed[index], scores.float())


def test_a_top_k_of_one_leaves_one_token_although_it_is_drawn_greedily(kernels):
    processed = kernels.processed_logits(randn(1, 300), make_rows(1, top_k=1), make_samples([0]))
    assert processed.isfinite().sum() == 1


def test_the_twins_agree_on_logits_with_ties(triton_twins, dtype):
    count, vocab = (120, 128256) if DEVICE.type == "cuda" else (12, 5000)
    logits, rows, samples, _ = varied_batch(count, vocab)
    logits = ((logits * 4).round() / 4).to(dtype)
    expected = torch_sample(logits, rows, samples)
    assert triton_twins.sample(logits, rows, samples).tolist() == expected.tolist()


@pytest.mark.parametrize("settings", FILTERS, ids=lambda settings: "+".join(settings))
def test_draws_follow_the_distribution(request, settings):
    """Without a GPU this takes the PyTorch sampler, since the interpreter is too slow."""
    on_gpu = DEVICE.type == "cuda"
    sample = request.getfixturevalue("triton_twins").sample if on_gpu else torch_sample
    draws, logits = 40_000, randn(40)
    rows = make_rows(1, seed_low=7, **settings)
    tokens = sample(logits.repeat(draws, 1), rows, make_samples(0, offsets=range(draws)))
    counts, expected = tokens.bincount(minlength=40), warp(logits, **settings).softmax(0) * draws
    kept = expected > 0
    assert not counts[~kept].any()
    chi_square = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    assert torch.special.gammaincc((kept.sum() - 1) / 2, chi_square / 2) > 1e-4  # the p-value


@pytest.mark.parametrize(
    "settings", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1.0}, {"temperature": 1e-5}], ids=str
)
def test_the_tightest_settings_are_greedy(kernels, settings):
    logits, rows = randn(2, 300), make_rows(1, **{"temperature": 1.0} | settings)
    tokens = kernels.sample(logits, rows, make_samples(0, offsets=range(2)))
    assert tokens.tolist() == logits.argmax(dim=1).tolist()


@pytest.mark.parametrize("top_k", [5, 300, 10**6])
def test_top_k_beyond_the_tokens_that_are_allowed(kernels, top_k):
    logits = torch.full((8, 300), -torch.inf, device=DEVICE)
    logits[:, [17, 250]] = -3.0
    rows = make_rows(1, temperature=1.0, top_k=top_k, top_p=0.99)
    tokens = kernels.sample(logits, rows, make_samples(0, offsets=range(8)))
    assert set(tokens.tolist()) == {17, 250}


@pytest.mark.parametrize("settings", [{}, FILTERS[-1]], ids=["greedy", "filtered"])
def test_logits_that_are_not_numbers_still_give_a_token(kernels, settings):
    logits = randn(4, 300)
    logits[0], logits[1], logits[2, ::7], logits[3, 9] = torch.nan, -torch.inf, torch.nan, torch.inf
    tokens = kernels.sample(logits, make_rows(1, **settings), make_samples([0] * 4))
    assert all(0 <= token < 300 for token in tokens.tolist())
