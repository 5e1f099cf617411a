"""The launcher's settings. Each field is a flag, and its annotation holds the help text."""

from dataclasses import dataclass, replace
from typing import Annotated

from baton.engine.config import EngineConfig
from baton.proto.control import WorkerRole
from baton.proto.errors import SetupError


@dataclass(frozen=True, kw_only=True)
class LaunchSettings:
    prefill: Annotated[int | None, "Prefill workers. Default: 1, or 0 with --both alone."] = None
    decode: Annotated[int | None, "Decode workers. Default: 1, or 0 with --both alone."] = None
    both: Annotated[
        int | None,
        "Workers that prefill and decode. Default: 0, but on GPUs as many as fit and no others,"
        " unless a flag names the prefill or decode role.",
    ] = None
    encode: Annotated[int, "Workers that only run the tower of a model that reads media."] = 0
    prefill_tp: Annotated[int | None, "Prefill workers' --tensor-parallel-size."] = None
    decode_tp: Annotated[int | None, "Decode workers' --tensor-parallel-size."] = None
    prefill_pp: Annotated[int | None, "Prefill workers' --pipeline-parallel-size."] = None
    decode_pp: Annotated[int | None, "Decode workers' --pipeline-parallel-size."] = None
    prefill_dp: Annotated[int | None, "Prefill workers' --data-parallel-size."] = None
    decode_dp: Annotated[int | None, "Decode workers' --data-parallel-size."] = None
    gateways: Annotated[
        int | None, "Gateway processes, which share the port. Default: enough for the cards."
    ] = None
    prefill_args: Annotated[str, "Prefill workers' own flags, in one string."] = ""
    decode_args: Annotated[str, "Decode workers' own flags."] = ""
    both_args: Annotated[str, "The --both workers' own flags."] = ""
    encode_args: Annotated[str, "Encode workers' own flags."] = ""
    redis_url: Annotated[str | None, "A Redis to use. Default: start one."] = None

    def __post_init__(self) -> None:
        for role, count in self.counts.items():
            if count < 0:
                raise SetupError(f"--{role} must be at least 0, not {count}")
        sizes = ("prefill_tp", "decode_tp", "prefill_pp", "decode_pp", "prefill_dp", "decode_dp")
        for name in (*sizes, "gateways"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise SetupError(f"--{name.replace('_', '-')} must be at least 1, not {value}")
        if sum(self.counts.values()) == self.encode:
            raise SetupError("--prefill, --decode and --both are all 0: a cluster needs a worker")

    def fitted_to(self, engine: EngineConfig, cards: int) -> "LaunchSettings":
        """These settings, with `both` workers on all cards if no layout was given.

        `engine` is that of such a worker. Two on one card would take turns on it, which only delays
        first tokens.
        """
        if self.names_layout or not cards or engine.device == "cpu":
            return self
        is_one = engine.device.startswith("cuda:") or engine.gpus or engine.data_parallel_size > 1
        return replace(self, both=1 if is_one else max((cards - self.encode) // engine.ranks, 1))

    @property
    def names_layout(self) -> bool:
        counts = (self.prefill, self.decode, self.both)
        return bool(counts != (None, None, None) or self.args["prefill"] or self.args["decode"])

    @property
    def counts(self) -> dict[WorkerRole, int]:
        """The number of workers to start in each role."""
        default = 0 if self.both and self.prefill is None and self.decode is None else 1
        return {
            "prefill": default if self.prefill is None else self.prefill,
            "decode": default if self.decode is None else self.decode,
            "both": self.both or 0,
            "encode": self.encode,
        }

    @property
    def args(self) -> dict[WorkerRole, str]:
        """The extra worker flags of each role, as a command line."""

        def sizes(**of: int | None) -> str:
            return "".join(f"--{kind}-parallel-size {size} " for kind, size in of.items() if size)

        prefill = sizes(tensor=self.prefill_tp, pipeline=self.prefill_pp, data=self.prefill_dp)
        decode = sizes(tensor=self.decode_tp, pipeline=self.decode_pp, data=self.decode_dp)
        return {
            "prefill": prefill + self.prefill_args,
            "decode": decode + self.decode_args,
            "both": self.both_args,
            "encode": sizes(tensor=1, pipeline=1, data=1) + self.encode_args,
        }


@dataclass(frozen=True, kw_only=True)
class ScaleSettings:
    prefill: Annotated[int | None, "Workers started as prefill. Default: as many as now."] = None
    decode: Annotated[int | None, "Workers started as decode."] = None
    both: Annotated[int | None, "Workers started as both, whatever role they have been given."] = (
        None
    )
    encode: Annotated[int | None, "Encode workers."] = None
