"""Finds out which workers have cached the start of a prompt."""

import asyncio
import functools
import time
from collections import OrderedDict
from collections.abc import Sequence

from baton.proto.hashing import HASH_TOKENS, STRETCH_RUNS, LazyChain, chain_hashes, chain_root
from baton.services.directory import Directory, Match
from baton.services.router.costs import MIN_FETCH_TOKENS
from baton.services.router.fleet import Fleet
from baton.services.router.member import Member
from baton.services.router.policy import LOCAL_MOST_TOKENS

OPENINGS_KEPT = 16_384
DISTRUST_SECONDS = 600.0

NO_MATCH = Match()


class Prefix:
    """What is known about where one prompt is cached. Without `roots`, nothing is wanted."""

    def __init__(self, prompt: Sequence[int] = (), roots: dict[str, bytes] | None = None) -> None:
        self._prompt, self._roots = prompt, roots or {}
        self.chains: dict[str, Sequence[bytes]] = {}  # by fingerprint, once they are needed
        self.matches: dict[str, Match] = {}  # by worker id, longest first
        self.sampled: set[str] = set()  # the workers that `matches` is sure not to leave out

    def hash(self, fingerprint: str) -> list[bytes]:
        """The whole chain."""
        if (root := self._roots.get(fingerprint)) is None:
            return []
        if not isinstance(chain := self.chains.get(fingerprint), list):
            chain = self.chains[fingerprint] = chain_hashes(root, self._prompt)
        return chain

    def chain(self, member: Member) -> Sequence[bytes]:
        return self.chains.get(member.info.fingerprint, ())

    def chain_with(self, member: Member, more: Sequence[int]) -> list[bytes]:
        if (root := self._roots.get(member.info.fingerprint)) is None:
            return []
        chain = self.hash(member.info.fingerprint)
        return chain + chain_hashes(root, [*self._prompt, *more], chain)

    def match(self, member: Member) -> Match:
        return self.matches.get(member.id, NO_MATCH)


class Finder:
    """Asks the index, unless the answer is all but certain to change nothing.

    One prefill and one decode worker leave no choice for a long prompt, and can lend each other
    only what some gateway has sent them. So if this gateway has never seen how the prompt opens,
    the job leaves first and the index is asked afterwards. If that shows the guess wrong, another
    gateway or an earlier one has fed these workers, and the guessing stops for a while.
    """

    def __init__(self, fleet: Fleet, directory: Directory) -> None:
        self._fleet, self._directory = fleet, directory
        self._openings: OrderedDict[bytes, None] = OrderedDict()
        self._distrust_until = 0.0
        self._checks: set[asyncio.Task[None]] = set()

    async def look_up(self, prompt: list[int], scope: str) -> Prefix:
        roots = {each: chain_root(each, scope) for each in self._fleet.fingerprints}
        prefix, is_new = Prefix(prompt, roots), False
        if self._is_one_pair():
            (root,) = roots.values()
            opening = chain_hashes(root, prompt[:MIN_FETCH_TOKENS])
            is_new = self.note(opening)
            trusted = time.monotonic() > self._distrust_until
            if is_new and trusted and len(prompt) > LOCAL_MOST_TOKENS:
                self._checks.add(check := asyncio.create_task(self._check(opening)))
                check.add_done_callback(self._checks.discard)
                return prefix
        if self._fleet.is_large:
            for kind in self._fleet.kinds:
                prefix.sampled.update([member.id for member in kind.sample()])
            prefix.chains = {each: LazyChain(root, prompt) for each, root in roots.items()}
            runs = _landmarks(len(prompt) // HASH_TOKENS)
            chains = [[chain[n - 1] for n in runs] for chain in prefix.chains.values()]
            prefix.matches = await self._directory.matches(chains, list(prefix.sampled), runs)
        else:
            prefix.matches = await self._directory.matches(list(map(prefix.hash, roots)))
        if is_new:
            self._expect_none(prefix.matches)
        return prefix

    def note(self, chain: list[bytes]) -> bool:
        """Some worker is to cache these tokens. True if nothing has opened like them before."""
        for digest in chain[MIN_FETCH_TOKENS // HASH_TOKENS - 1 :][:1]:
            is_new = self._openings.pop(digest, True) is not None
            self._openings[digest] = None
            if len(self._openings) > OPENINGS_KEPT:
                self._openings.popitem(last=False)
            return is_new
        return False

    def _is_one_pair(self) -> bool:
        if len(self._fleet.members) != 2:
            return False
        one, other = (member.info for member in self._fleet.members.values())
        roles = {one.role, other.role}
        return roles == {"prefill", "decode"} and one.fingerprint == other.fingerprint

    async def _check(self, opening: list[bytes]) -> None:
        self._expect_none(await self._directory.matches([opening]))

    def _expect_none(self, matches: dict[str, Match]) -> None:
        if any(match.tokens >= MIN_FETCH_TOKENS for match in matches.values()):
            self._distrust_until = time.monotonic() + DISTRUST_SECONDS


@functools.lru_cache(maxsize=4096)
def _landmarks(runs: int) -> list[int]:
    """The lengths that a large fleet is asked about: close together only at a prompt's two ends."""
    near_ends = (n for far in (1, 2, 4, 8) for n in (far, runs + 1 - far) if 0 < n <= runs)
    return sorted({*near_ends, *range(STRETCH_RUNS, runs, STRETCH_RUNS)})
