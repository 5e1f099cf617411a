"""What the cache knows of conversations: where the next turn may go on, and which have returned."""

from collections import OrderedDict
from typing import NamedTuple

from baton.engine.cache.block_pool import Key
from baton.engine.cache.group import Hashes
from baton.engine.cache.manager import CacheManager
from baton.engine.cache.recurrent import GENERATION_PROMPT_TOKENS
from baton.proto.hashing import HASH_TOKENS

# A conversation that has come back once is likely to do so again, so it is marked for this long.
RETURNING_SECONDS = 300.0
# A prompt that adds more than this to an earlier one is rather a new use of a shared text.
_MOST_ADDED_TOKENS = 2048
_REMEMBERED_PROMPTS = 2**16


class Turn(NamedTuple):
    """A prompt and its reply, which a later prompt may repeat."""

    hashes: Hashes
    prompt_length: int
    cached_tokens: int  # the part of the prompt that an earlier one had

    def blocks_in(self, cache: CacheManager) -> list[dict[int, Key]]:
        """By group and entry, in order, the cached blocks that a later prompt is likely to need."""
        prompt, whole = self.prompt_length, len(self.hashes) * HASH_TOKENS
        ends = [whole]
        if not all(group.needs_whole_prefix for group in cache.groups):
            ends += self.cached_tokens, prompt - GENERATION_PROMPT_TOKENS, prompt - 1
        found: list[dict[int, Key]] = [{} for _ in cache.groups]
        for most in sorted({min(end, whole) // cache.block_size for end in ends if end > 0}):
            prefix = cache.find_prefix(self.hashes, most)
            for by_entry, keys in zip(found, prefix.keys, strict=True):
                by_entry.update(enumerate(keys, prefix.length - len(keys)))
        return found


class Conversations:
    """Marks the conversations that are expected back, so that they outlast other prompts."""

    def __init__(self, cache: CacheManager) -> None:
        self._cache = cache
        # One hash near the end of each prompt, with its request. It outlasts the prompt's blocks.
        self._requests: OrderedDict[bytes, int] = OrderedDict()

    def mark(self, turn: Turn, owner: str, seconds: float) -> None:
        keys = [list(blocks.values()) for blocks in turn.blocks_in(self._cache)]
        self._cache.marks.add(owner, keys, seconds)

    def note(self, turn: Turn, owner: str, request: int) -> None:
        """Records a turn that has ended, and marks it if it was not its conversation's first.

        Turns of one `request`, such as its choices or a beam search's steps, are no conversation.
        """
        if self._is_returning(turn, request):
            self.mark(turn, owner, RETURNING_SECONDS)

    def _is_returning(self, turn: Turn, request: int) -> bool:
        """Records a prompt. True if most of it is an earlier request's prompt."""
        end = max(turn.prompt_length - GENERATION_PROMPT_TOKENS, 0) // HASH_TOKENS
        first = max(end - 1 - _MOST_ADDED_TOKENS // HASH_TOKENS, (end - 1) // 2, 0)
        if not (recent := turn.hashes[first:end]):
            return False
        earlier = [each for each in recent if self._requests.get(each, request) != request]
        # Each counts once. The hash of a very short question lies in its system prompt, and would
        # make every other question look like its next turn.
        for digest in earlier:
            del self._requests[digest]
        self._requests[recent[-1]] = request
        if len(self._requests) > _REMEMBERED_PROMPTS:
            self._requests.popitem(last=False)
        return bool(earlier)
