"""The planner's settings. Each field is a flag, and its annotation holds the help text."""

from dataclasses import dataclass
from typing import Annotated, Literal

from baton.plan.cards import CARDS, Card
from baton.proto.errors import SetupError

_FIGURES = ("memory_gb", "bandwidth_gbs", "tflops", "peer_gbs")
_RANGES = {
    "cards": (1, 64),
    "tensor_parallel_size": (1, 64),
    "requests": (1, 10**6),
    "speed": (0.001, 10**5),
    "rate": (0.001, 10**4),
    "input_tokens": (1, 10**7),
    "output_tokens": (1, 10**6),
    "link_gbps": (0.1, 10**5),
    **{f"card_{name}": (0.1, 10**6) for name in _FIGURES},
}


@dataclass(frozen=True, kw_only=True)
class PlanSettings:
    model: Annotated[str | None, "A hub id or a folder. Default: Llama-3.1-8B's shape."] = None
    quantization: Annotated[Literal["fp8", "bitsandbytes"] | None, "As for `baton up`."] = None
    kv_cache_dtype: Annotated[Literal["auto", "fp8"], "As for `baton up`."] = "auto"
    cards: Annotated[int, "Cards to divide, or with --url, workers."] = 4
    card: Annotated[str, f"{', '.join(CARDS)}, or a name for the next three."] = "H100"
    card_memory_gb: Annotated[float | None, "Its memory. Default: that of --card."] = None
    card_bandwidth_gbs: Annotated[float | None, "Its memory's bandwidth, in GB/s."] = None
    card_tflops: Annotated[float | None, "Its dense 16-bit TFLOP/s."] = None
    card_peer_gbs: Annotated[float | None, "GB/s from it to another rank's card."] = None
    tensor_parallel_size: Annotated[int | None, "Try only this one. Default: 1, 2, 4 and 8."] = None
    url: Annotated[str | None, "A running fleet, whose rates replace --model and --card."] = None
    admin_key: Annotated[str | None, "Its --admin-key."] = None
    requests: Annotated[
        int | None, "Requests to simulate. Default: a trace's first 500, or else about 40 s."
    ] = None
    speed: Annotated[float, "How many times faster than recorded a trace's requests arrive."] = 1.0
    rate: Annotated[
        float | None, "Without a trace: requests a second. Default: near the most that fit."
    ] = None
    input_tokens: Annotated[int, "Without a trace: the mean length of a prompt."] = 1024
    output_tokens: Annotated[int, "Without a trace: that of an answer."] = 256
    link_gbps: Annotated[float, "Gigabits a second at which KV leaves a worker."] = 400.0

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise SetupError(f"{_flag(name)} must be from {least} to {most:,}, not {value}")
        changed = [name for name, value in vars(self).items() if value != getattr(type(self), name)]
        of_model = {"quantization", "kv_cache_dtype"}
        measured = {"model", "card", "tensor_parallel_size", "link_gbps", *of_model}
        for name in changed:
            if self.url and (name in measured or name.startswith("card_")):
                raise SetupError(f"--url plans for the workers that run there: omit {_flag(name)}")
            if name in of_model and not self.model:
                raise SetupError(f"{_flag(name)} needs --model")

    def chosen_card(self) -> Card:
        given = {name: value for name in _FIGURES if (value := getattr(self, f"card_{name}"))}
        if known := {name.lower(): card for name, card in CARDS.items()}.get(self.card.lower()):
            name = f"{known.name}, with other figures" if given else known.name
            return known._replace(name=name, **given)
        if missing := [_flag(f"card_{name}") for name in _FIGURES[:3] if name not in given]:
            raise SetupError(
                f"--card {self.card} is none of {', '.join(CARDS)}: give {', '.join(missing)}"
            )
        return Card(self.card, **given)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
