"""The planner's settings. Each field is a flag, and its annotation holds the help text."""

from dataclasses import dataclass
from typing import Annotated

from baton.proto.errors import SetupError


@dataclass(frozen=True, kw_only=True)
class PlanSettings:
    cards: Annotated[int, "H100 cards to divide, one worker on each."] = 4
    requests: Annotated[int, "How many of the trace's first requests to replay."] = 500
    speed: Annotated[float, "How many times faster than recorded they arrive."] = 1.0
    link_gbps: Annotated[float, "Gigabits a second at which KV leaves a worker."] = 400.0

    def __post_init__(self) -> None:
        ranges = {"cards": (2, 64), "requests": (1, 10**6), "speed": (0.001, 10**5)}
        for name, (least, most) in (ranges | {"link_gbps": (0.1, 10**5)}).items():
            if not least <= (value := getattr(self, name)) <= most:
                flag = name.replace("_", "-")
                raise SetupError(f"--{flag} must be from {least} to {most:,}, not {value}")
