"""The benchmark's settings. Each field is a flag, and its annotation holds the help text."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Struct

from baton.proto.errors import SetupError

Pacing = Literal["concurrency", "rate", "speed"]

MAX_TOKENS = 10_000_000
MAX_COUNT = 1_000_000


class Level(Struct, frozen=True):
    """The load of one run: a concurrency, an arrival rate, or a trace's speed."""

    pacing: Pacing
    value: float

    def __str__(self) -> str:
        return f"{self.pacing} {self.value:g}"


@dataclass(frozen=True, kw_only=True)
class LoadSettings:
    """The requests to send."""

    load: Annotated[
        Literal["random", "shared-prefix", "multi-turn", "agent"], "The kind of made-up prompts."
    ] = "random"
    prompts: Annotated[Path | None, "A .txt, .jsonl or .json file."] = None
    trace: Annotated[Path | None, "A trace in Mooncake's format."] = None
    requests: Annotated[
        int | None,
        "Requests, or conversations, at each level. "
        "Default: the whole file, or else 4 a user or 30 s of arrivals, but at least 32.",
    ] = None
    input_tokens: Annotated[int, "Tokens of a made-up prompt or turn, beside any prefix."] = 256
    output_tokens: Annotated[int, "Tokens to ask for, unless the file says."] = 64
    prefix_tokens: Annotated[int, "Tokens of a shared prefix, or an agent's system prompt."] = 1024
    prefixes: Annotated[int, "Different shared prefixes."] = 4
    turns: Annotated[int, "Turns of a multi-turn or agent's conversation."] = 4
    images: Annotated[int, "Made-up pictures in the first turn of each made-up prompt."] = 0
    image_size: Annotated[int, "Their width and height in pixels."] = 1024
    trace_scale: Annotated[float, "Multiplies the trace's prompt and output lengths."] = 1.0
    tokenizer: Annotated[
        str | None, "The server's (hub id or folder), for exact prompt lengths."
    ] = None
    endpoint: Annotated[
        Literal["chat", "completions", "embeddings", "rerank"], "The route to call."
    ] = "chat"
    batch_size: Annotated[int, "Texts to embed, or documents to rerank, in a request."] = 1
    temperature: Annotated[float, "Of every request."] = 0.0
    ignore_eos: Annotated[bool, "Ask for every token. Not all servers accept this field."] = True
    seed: Annotated[
        int | None, "Repeats the made-up text. Default: new text, which no cache holds."
    ] = None

    @property
    def pools(self) -> bool:
        """True if the requests ask for vectors or scores, and so for no tokens."""
        return self.endpoint in ("embeddings", "rerank")

    @property
    def has_turns(self) -> bool:
        return self.load in ("multi-turn", "agent")

    def __post_init__(self) -> None:
        for name in ("input_tokens", "output_tokens", "prefix_tokens"):
            _check(name, getattr(self, name), MAX_TOKENS)
        for name in ("requests", "prefixes", "turns", "batch_size"):
            _check(name, getattr(self, name), MAX_COUNT)
        _check("trace_scale", self.trace_scale, 100)
        _check("images", self.images or None, 1000)
        _check("image_size", self.image_size, 8192)
        if self.images and (self.endpoint != "chat" or self.prompts or self.trace):
            raise SetupError("--images needs --endpoint chat, and no --prompts or --trace")
        if not 0 <= self.temperature < math.inf:
            raise SetupError(f"--temperature must be at least 0, not {self.temperature:g}")
        if sum([self.load != "random", self.prompts is not None, self.trace is not None]) > 1:
            raise SetupError("give only one of --load, --prompts and --trace")
        if self.trace_scale != 1 and self.trace is None:
            raise SetupError("--trace-scale needs --trace")
        if self.pools and (self.has_turns or self.trace):
            raise SetupError(f"--endpoint {self.endpoint} takes no --trace or load with turns")
        if self.batch_size > 1 and not self.pools:
            raise SetupError("--batch-size needs --endpoint embeddings or rerank")


@dataclass(frozen=True, kw_only=True)
class PaceSettings:
    """When to send requests.

    Each field takes a list such as 1,4,16, with one run for each value.
    """

    concurrency: Annotated[str | None, "Requests in flight, such as 1,4,16. Default: 1."] = None
    rate: Annotated[str | None, "Poisson arrivals a second, as a list."] = None
    speed: Annotated[str | None, "A trace's speed-up, as a list. Default: 1."] = None

    def levels(self, *, traced: bool) -> list[Level]:
        lists: dict[Pacing, str | None] = {
            "concurrency": self.concurrency,
            "rate": self.rate,
            "speed": self.speed,
        }
        given = [(pacing, text) for pacing, text in lists.items() if text is not None]
        if len(given) > 1:
            raise SetupError("give only one of --concurrency, --rate and --speed")
        if self.speed is not None and not traced:
            raise SetupError("--speed needs --trace")
        if not given:
            return [Level("speed" if traced else "concurrency", 1)]
        ((pacing, text),) = given
        number, example = (int, "1,4,16") if pacing == "concurrency" else (float, "0.5,1,2")
        try:
            values = [number(word) for word in text.split(",")]
        except ValueError:
            raise SetupError(f"--{pacing} takes a list such as {example}, not {text!r}") from None
        for value in values:
            _check(pacing, value, 100_000)
        return [Level(pacing, value) for value in values]


@dataclass(frozen=True, kw_only=True)
class Objectives:
    """What a request must meet to count towards goodput."""

    max_ttft_ms: Annotated[float | None, "Objective: time to the first token."] = None
    max_tpot_ms: Annotated[float | None, "Objective: mean time for a token after the first."] = None
    max_gap_ms: Annotated[float | None, "Objective: the longest pause within an answer."] = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            _check(name, value, 10**9)


@dataclass(frozen=True, kw_only=True)
class ReportSettings:
    json: Annotated[Path | None, "Write the results here."] = None
    plot: Annotated[Path | None, "Draw latency against load (.png, .svg or .pdf)."] = None
    overlay: Annotated[Path | None, "An earlier --json file to plot too."] = None
    label: Annotated[str | None, "This server's name in the results. Default: URL."] = None

    def __post_init__(self) -> None:
        if self.overlay and not self.plot:
            raise SetupError("--overlay needs --plot")
        if self.plot and self.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise SetupError(f"--plot must end in .png, .svg or .pdf, not {self.plot}")


def _check(name: str, value: float | None, most: int) -> None:
    if value is not None and not 0 < value <= most:
        flag = name.replace("_", "-")
        raise SetupError(f"--{flag} must be above 0 and at most {most:,}, not {value}")
