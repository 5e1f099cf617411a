"""The words from which made-up prompts are built. Each is one token."""

from baton.models.loading.hub import fetch_checkpoint
from baton.models.loading.tokenizer import load_tokenizer
from baton.proto.errors import SetupError

_COMMON = """
air all and area back bad bed big bird black blue boat body book box boy call car case cat child
city class cold come cut dark day deep dog door down early earth east end eye face fact fall far
farm fast field find fire fish food foot form free friend full game girl give gold good great green
ground group hand hard head heart help high hill home horse hot hour house idea job keep key kind
king land large late law left life light line list long low make man map mind money moon name near
new night north note old open page paper part place plan play point power rain read red right river
road rock room run school sea ship short side sky small snow song sound south star state stone
story street sun table team time top town tree turn view voice walk wall war water way week west
white wind wood word work world year young
"""
COMMON_WORDS = [f" {word}" for word in _COMMON.split()]
_TOKENS_TRIED = 8192


def words_of(model: str) -> list[str]:
    """Words that are one token for this tokenizer or, if it has hardly any, letters."""
    tokenizer = load_tokenizer(fetch_checkpoint(model, weights=False).folder).backend_tokenizer

    def length(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False))

    words: list[str] = []
    letters: list[str] = []
    for token in range(min(tokenizer.get_vocab_size(), _TOKENS_TRIED)):
        # Many decoders drop the space before a text's first token, so read a second copy.
        piece = tokenizer.decode([token, token])[len(tokenizer.decode([token])) :]
        word = piece.removeprefix(" ")
        if word.isascii() and word.isalnum() and length(piece * 3) == length(piece * 2) + 1:
            (letters if word == piece else words).append(piece)
    if len(pieces := words if len(words) >= 50 else letters) < 10:
        raise SetupError(f"the tokenizer of {model} has too few words; use --prompts")
    return pieces
