"""Drawing a token from each row of logits, by Gumbel-max.

The order is that of `transformers`: bias, penalties, temperature, top-k, top-p, min-p. Tokens that
tie with the last one kept are kept too. Penalties are counted afresh from the row's tokens, drafts
included, so there is no state to hand over or to roll back.
"""

import torch
from torch import Tensor

from baton.kernels.sampling.noise import gumbel
from baton.kernels.state.rows import Rows, Samples


def sample(logits: Tensor, rows: Rows, samples: Samples) -> Tensor:
    """Draws an int32 token from each row of `[samples, vocabulary]`, which it leaves as it is."""
    row, positions = samples.rows, rows.length[samples.rows] + samples.offsets
    scores = _adjusted(logits, rows, row, positions)
    tokens = scores.argmax(dim=-1)
    if len(random := rows.temperature[row].nonzero().flatten()):
        row = row[random]
        scores = scores[random] / rows.temperature[row, None]
        scores.masked_fill_(scores < _cutoff(scores, rows, row), -torch.inf)
        key = (rows.seed_low[row], rows.seed_high[row], samples.choices[random], positions[random])
        tokens[random] = scores.add_(gumbel(*key, scores.shape[1])).argmax(dim=-1)
    return tokens.int()


def processed_logits(logits: Tensor, rows: Rows, samples: Samples) -> Tensor:
    """The float32 logits that `sample` draws from, with -inf for the tokens that it cannot draw.

    A greedy row has no temperature and no filters, unless a `top_k` of 1 made it greedy.
    """
    row = samples.rows
    scores = _adjusted(logits, rows, row, rows.length[row] + samples.offsets)
    is_random = rows.temperature[row, None] > 0
    scores /= torch.where(is_random, rows.temperature[row, None], 1)
    is_filtered = is_random | (rows.top_k[row, None] == 1)
    return scores.masked_fill_(is_filtered & (scores < _cutoff(scores, rows, row)), -torch.inf)


def _adjusted(logits: Tensor, rows: Rows, row: Tensor, positions: Tensor) -> Tensor:
    scores = logits.to(torch.float32, copy=True)
    _bias(scores, rows, row)
    _ban_early_stops(scores, rows, row, positions)
    _penalize(scores, rows, row, positions)
    return scores


def _bias(scores: Tensor, rows: Rows, row: Tensor) -> None:
    counts = rows.num_biases[row, None]
    if width := int(counts.max()):
        index, column = (torch.arange(width, device=row.device) < counts).nonzero().unbind(1)
        scores[index, rows.bias_ids[row[index], column]] += rows.bias_values[row[index], column]


def _ban_early_stops(scores: Tensor, rows: Rows, row: Tensor, positions: Tensor) -> None:
    stops = rows.stop_ids[row]
    banned = (stops >= 0) & (positions < rows.min_length[row])[:, None]
    scores[banned.nonzero()[:, 0], stops[banned]] = -torch.inf


def _penalize(scores: Tensor, rows: Rows, row: Tensor, positions: Tensor) -> None:
    repetition = rows.repetition_penalty[row, None]
    presence, frequency = rows.presence_penalty[row, None], rows.frequency_penalty[row, None]
    chosen = ((repetition != 1) | (presence != 0) | (frequency != 0)).nonzero()[:, 0]
    if not len(chosen):
        return
    row, ends, part = row[chosen], positions[chosen, None], scores[chosen]
    at = torch.arange(int(ends.max()), device=row.device)
    tokens = rows.tokens[row, : len(at)].long()
    before, is_output = at < ends, at >= rows.prompt_length[row, None]
    seen = torch.zeros_like(part).scatter_add_(1, tokens, before.float()) > 0
    times = torch.zeros_like(part).scatter_add_(1, tokens, (before & is_output).float())
    repeated = torch.where(part > 0, part / repetition[chosen], part * repetition[chosen])
    part = torch.where(seen, repeated, part)
    scores[chosen] = part - times * frequency[chosen] - (times > 0) * presence[chosen]


def _cutoff(scores: Tensor, rows: Rows, row: Tensor) -> Tensor:
    """`[samples, 1]`: the lowest score that top-k, top-p and min-p all keep."""
    top_k, top_p = rows.top_k[row, None].long(), rows.top_p[row, None]
    cutoff = scores.amax(dim=-1, keepdim=True) + rows.min_p[row, None].log()
    chosen = ((top_k > 0) | (top_p < 1)).nonzero()[:, 0]
    if len(chosen):
        top_k = torch.where(top_k > 0, top_k, scores.shape[1])[chosen].clamp(max=scores.shape[1])
        ranked = scores[chosen].sort(dim=-1, descending=True).values
        floor = ranked.gather(1, top_k - 1)
        mass = (ranked - ranked[:, :1]).exp_().mul_(ranked >= floor).cumsum(dim=-1)
        last = (mass < top_p[chosen] * mass[:, -1:]).sum(dim=-1, keepdim=True)
        floor = torch.where(top_p[chosen] < 1, ranked.gather(1, last), floor)
        cutoff[chosen] = torch.maximum(cutoff[chosen], floor)
    return cutoff
