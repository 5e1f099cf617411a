"""The blocks of a parsed reply, and what has been added to them since a client was last told."""

import random
import secrets
import string
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["reasoning", "text", "call"]


@dataclass(eq=False)
class Block:
    """One stretch of a reply: reasoning, text, or a single tool call."""

    kind: Kind
    index: int  # its position among the reply's blocks
    name: str = ""
    call_id: str = ""
    complete: bool = False  # True for a call that has ended and parsed
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The block's text so far. For a call, that is its arguments as JSON."""
        return "".join(self.pieces)


class BlockWriter:
    """Builds a reply's blocks. Whitespace before a marker belongs to no block."""

    def __init__(self, *, include_reasoning: bool, seed: str = "") -> None:
        self._seed = seed or secrets.token_hex(16)  # of the calls' ids
        self.blocks: list[Block] = []
        self.calls: list[Block] = []
        self._include_reasoning = include_reasoning
        self._space: list[str] = []  # trailing whitespace, held until more text follows
        self._space_before_call = ""
        # Each block that has grown, with the number of pieces that it had before.
        self._grown: list[tuple[Block, int]] = []

    def take_updates(self) -> list[tuple[Block, str]]:
        grown, self._grown = self._grown, []
        return [(block, "".join(block.pieces[start:])) for block, start in grown]

    def write(self, kind: Kind, text: str) -> None:
        """Adds reasoning or text, and holds back the whitespace at its end."""
        if body := text.rstrip():
            self.write_now(kind, body)
        if len(body) < len(text):
            self._space.append(text[len(body) :])

    def write_now(self, kind: Kind, text: str = "") -> None:
        """Adds reasoning or text, after any whitespace that was held back."""
        if self._space:
            text = self.take_space() + text
        if text and (kind == "text" or self._include_reasoning):
            if not self.blocks or self.blocks[-1].kind != kind:
                self.blocks.append(Block(kind, len(self.blocks)))
            self.append(text)

    def take_space(self) -> str:
        space, self._space = self._space, []
        return "".join(space)

    def open_call(self, name: str) -> Block:
        self._space_before_call = self.take_space()
        # Mistral's templates accept only ids of nine letters and digits.
        draw = random.Random(f"{self._seed} {len(self.calls)}")
        call_id = "".join(draw.choices(string.ascii_letters + string.digits, k=9))
        self.calls.append(Block("call", len(self.blocks), name, call_id))
        self.blocks.append(self.calls[-1])
        return self.calls[-1]

    def retract_call(self) -> None:
        """Removes the last block, which is a call, unless an update has already shown it."""
        if self._grown and self._grown[-1] == (self.calls[-1], 0):
            del self._grown[-1], self.blocks[-1], self.calls[-1]
        self._space = [self._space_before_call]

    def append(self, text: str) -> None:
        """Adds text to the last block."""
        block = self.blocks[-1]
        if not self._grown or self._grown[-1][0] is not block:
            self._grown.append((block, len(block.pieces)))
        block.pieces.append(text)
