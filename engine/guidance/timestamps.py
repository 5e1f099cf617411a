"""The logits processor that makes Whisper write its text between pairs of timestamps."""

import torch
from torch import Tensor


def whisper_timestamps(
    logits: Tensor,
    prompt: list[int],
    output: list[int],
    *,
    end_of_text: int,
    first_timestamp: int,
    latest_start: int,
    suppressed: list[int],
) -> Tensor:
    """Allows only outputs like `<0.00> text <2.40><2.40> text <5.00>`, whose times never fall.

    Text tokens lie below `end_of_text`. The first token is a timestamp up to `latest_start`.
    """
    logits, never = logits.clone(), -torch.inf
    logits[[token for token in suppressed if token < len(logits)]] = never
    logits[end_of_text + 1 : first_timestamp] = never
    words, times = logits[:first_timestamp], logits[first_timestamp:]
    stamps = [token - first_timestamp for token in output if token >= first_timestamp]
    if not stamps:
        words[:] = times[latest_start - first_timestamp + 1 :] = never
    elif output[-1] < first_timestamp:  # within a segment, which must not end where it began
        times[: stamps[-1] + 1] = never
    elif len(stamps) % 2:  # a segment has just begun
        times[:] = never
    else:  # a segment has just ended
        words[:end_of_text] = times[: stamps[-1]] = never
    # A time's probability is spread over neighbouring timestamps, so they compete together.
    words.masked_fill_(times.logsumexp(0) > words.max(), never)
    return logits
