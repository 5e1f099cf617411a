"""`TowerSpec`: how a family reads media. It needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class TowerSpec:
    """Names the parts of transformers that do the work. Each class here is "module:class"."""

    config: Any  # transformers' config of the whole model
    modalities: tuple[str, ...] = ("image",)

    # For workers.
    implementation: str = "baton.models.towers.tower:Tower"
    auto_class: str = "AutoModelForImageTextToText"
    modules: tuple[str, ...]  # those of that model which the tower needs
    # A row holds so many hidden states. The first is the token's embedding.
    states_per_row: int = 1
    # With M-RoPE, by rotating pair: 0 if it turns with a token's time, 1 its row, 2 its column.
    mrope_axes: tuple[int, ...] = ()
    is_bidirectional: bool = False  # some layers have `bidirectional_media`

    # For gateways.
    processor: str = "baton.models.towers.processor:Processor"  # "" if no chat brings its inputs
    processor_class: str = ""  # in transformers
    # Its arguments that follow from the config. Published files lack some, or have them wrong.
    processor_settings: Mapping[str, Any] = field(default_factory=dict)
    image_processor: str = ""  # only where `AutoImageProcessor` does not find Pillow's
    inputs: tuple[str, ...] = ("pixel_values",)  # the processor's outputs that the tower takes
    # Set it if `pixel_values` has no padding, so that it can travel as bytes. Its shape ends in
    # [channels, height, width] for "planes", in [channels * values] for "patches", and in
    # [values * channels] for "interleaved". In place of "patches", a processor may send the whole
    # picture as [height, width, channels].
    pixel_layout: Literal["planes", "patches", "interleaved"] | None = None
    marker: str = "{}"  # how a chat template writes a picture, around the processor's placeholder
    # What stands around the placeholders of a client's own rows. None if they lack what decides it.
    embeddings_frame: str | None = "{}"

    @property
    def width(self) -> int:
        """The number of values in a row of the tower's output."""
        return int(self.config.get_text_config().hidden_size) * self.states_per_row


def sectioned_axes(sections: list[int]) -> tuple[int, ...]:
    """`mrope_axes` for a config whose `mrope_section` counts consecutive pairs."""
    return tuple(index % 3 for index, count in enumerate(sections) for _ in range(count))


def interleaved_axes(sections: list[int]) -> tuple[int, ...]:
    """`mrope_axes` where the pairs take turns, until rows and columns have had their number."""
    pairs = range(3 * max(sections))
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs)
