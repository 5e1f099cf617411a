"""Finds out which workers have cached the start of a prompt."""

import asyncio
import functools
import time
from collections import OrderedDict
from collections.abc import Sequence

from baton.proto.hashing import HASH_TOKENS, STRETCH_RUNS, LazyChain, chain_hashes, chain_root
from baton.proto.media import MediaItem
from baton.services.directory import Directory, Match
from baton.services.router.costs import MIN_FETCH_TOKENS
from baton.services.router.fleet import Fleet
from baton.services.router.policy import LOCAL_MOST_TOKENS
from baton.services.router.worker_view import WorkerView

SEEN_PREFIXES = 16_384
DISTRUST_SECONDS = 600.0

NO_MATCH = Match()


class PrefixLookup:
    """One prompt's hash chains and where they are cached. Without `roots` it stays empty."""

    def __init__(
        self,
        prompt: Sequence[int] = (),
        roots: dict[str, bytes] | None = None,
        media: Sequence[MediaItem] = (),
    ) -> None:
        self._prompt, self._roots, self._media = prompt, roots or {}, media
        self.chains: dict[str, Sequence[bytes]] = {}  # by fingerprint, once they are needed
        self.matches: dict[str, Match] = {}  # by worker id, longest first
        self.sampled: set[str] = set()  # the workers that `matches` is sure not to leave out

    def hash(self, fingerprint: str) -> list[bytes]:
        """The prompt's whole hash chain for one KV fingerprint."""
        if (root := self._roots.get(fingerprint)) is None:
            return []
        if not isinstance(chain := self.chains.get(fingerprint), list):
            chain = self.chains[fingerprint] = chain_hashes(root, self._prompt, (), self._media)
        return chain

    def chain(self, worker: WorkerView) -> Sequence[bytes]:
        """The prompt's hash chain for `worker`, if a lookup has needed it."""
        return self.chains.get(worker.info.fingerprint, ())

    def chain_with(self, worker: WorkerView, more: Sequence[int]) -> list[bytes]:
        """The hash chain, for `worker`, of the prompt followed by `more`."""
        if (root := self._roots.get(worker.info.fingerprint)) is None:
            return []
        chain = self.hash(worker.info.fingerprint)
        return chain + chain_hashes(root, [*self._prompt, *more], chain, self._media)

    def match(self, worker: WorkerView) -> Match:
        return self.matches.get(worker.id, NO_MATCH)


class PrefixFinder:
    """Looks prompts up in the index, unless the result is all but certain to change nothing.

    One prefill and one decode worker leave no choice for a long prompt, and can lend each other
    only what some gateway has sent them. So if this gateway has never seen the start of the prompt,
    the job leaves first and the index is asked afterwards. If the index does list it, another
    gateway uses these workers, and the shortcut is turned off for a while.
    """

    def __init__(self, fleet: Fleet, directory: Directory) -> None:
        self._fleet, self._directory = fleet, directory
        self._seen: OrderedDict[bytes, None] = OrderedDict()
        self._distrust_until = 0.0
        self._checks: set[asyncio.Task[None]] = set()

    async def look_up(
        self, prompt: list[int], scope: str, media: Sequence[MediaItem]
    ) -> PrefixLookup:
        roots = {each: chain_root(each, scope) for each in self._fleet.fingerprints}
        prefix, is_new = PrefixLookup(prompt, roots, media), False
        if self._is_single_pair():
            (root,) = roots.values()
            start = chain_hashes(root, prompt[:MIN_FETCH_TOKENS], media=media)
            is_new = self.note(start)
            trusted = time.monotonic() > self._distrust_until
            if is_new and trusted and len(prompt) > LOCAL_MOST_TOKENS:
                self._checks.add(check := asyncio.create_task(self._check(start)))
                check.add_done_callback(self._checks.discard)
                return prefix
        if self._fleet.is_large:
            for group in self._fleet.groups:
                prefix.sampled.update([worker.id for worker in group.sample()])
            prefix.chains = {each: LazyChain(root, prompt, media) for each, root in roots.items()}
            runs = _probe_lengths(len(prompt) // HASH_TOKENS)
            chains = [[chain[n - 1] for n in runs] for chain in prefix.chains.values()]
            prefix.matches = await self._directory.matches(chains, list(prefix.sampled), runs)
        else:
            prefix.matches = await self._directory.matches(list(map(prefix.hash, roots)))
        if is_new:
            self._expect_none(prefix.matches)
        return prefix

    def note(self, chain: list[bytes]) -> bool:
        """Remembers the start of a chain that is about to be cached. True if that start is new."""
        for digest in chain[MIN_FETCH_TOKENS // HASH_TOKENS - 1 :][:1]:
            is_new = self._seen.pop(digest, True) is not None
            self._seen[digest] = None
            if len(self._seen) > SEEN_PREFIXES:
                self._seen.popitem(last=False)
            return is_new
        return False

    def _is_single_pair(self) -> bool:
        if len(self._fleet.workers) != 2:
            return False
        one, other = (worker.info for worker in self._fleet.workers.values())
        roles = {one.role, other.role}
        return roles == {"prefill", "decode"} and one.fingerprint == other.fingerprint

    async def _check(self, start: list[bytes]) -> None:
        self._expect_none(await self._directory.matches([start]))

    def _expect_none(self, matches: dict[str, Match]) -> None:
        """Turns the shortcut off for a while if a prompt that seemed new is cached somewhere."""
        if any(match.tokens >= MIN_FETCH_TOKENS for match in matches.values()):
            self._distrust_until = time.monotonic() + DISTRUST_SECONDS


@functools.lru_cache(maxsize=4096)
def _probe_lengths(runs: int) -> list[int]:
    """The prefix lengths that are looked up in a large fleet: dense only at a prompt's ends."""
    near_ends = (n for far in (1, 2, 4, 8) for n in (far, runs + 1 - far) if 0 < n <= runs)
    return sorted({*near_ends, *range(STRETCH_RUNS, runs, STRETCH_RUNS)})
