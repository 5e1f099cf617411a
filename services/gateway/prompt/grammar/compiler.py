"""Compiles each new grammar once, and checks values against schemas, both in child processes."""

import asyncio
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future

import msgspec

from baton.proto.sampling import MAX_GRAMMAR_CHARACTERS
from baton.services.gateway.errors import ApiError, bad_field
from baton.services.gateway.prompt.grammar.children import WAIT_SECONDS, Answer, Children
from baton.services.gateway.prompt.grammar.rules import Part
from baton.services.gateway.request import Json

CACHED_GRAMMARS = 256


class GrammarCompiler:
    """A cache of grammars over a few child processes. Use it on one event loop."""

    def __init__(self) -> None:
        # Apart, so that a finished reply does not wait for a slow grammar.
        self._compilers, self._checkers = Children("compile"), Children("check")
        self._cache: OrderedDict[tuple[str, bytes], Future[Answer]] = OrderedDict()

    async def compile(self, field: str, parts: list[Part], salt: str = "") -> Answer:
        """Returns the grammar for `parts`, or raises a 400 that names `field`.

        The cache is per `salt`, or a quick answer would show which schemas other clients use.
        """
        line = msgspec.json.encode(parts)
        too_large = bad_field(field, f"its grammar may have {MAX_GRAMMAR_CHARACTERS} bytes at most")
        if len(line) > MAX_GRAMMAR_CHARACTERS:
            raise too_large
        future = self._future(salt, line)
        if not future.done():
            await asyncio.wait([asyncio.wrap_future(future)], timeout=WAIT_SECONDS)
        if not future.done():
            raise ApiError(429, "Too many new grammars are waiting to be compiled.")
        if future.exception() or future.result().crashed:
            self._cache.pop((salt, line), None)
        compiled = future.result()
        if not compiled.grammar:
            raise bad_field(field, compiled.error[:500])
        if len(compiled.grammar) > MAX_GRAMMAR_CHARACTERS:
            raise too_large
        return compiled

    async def check(self, pairs: Iterable[tuple[Json, str | None]], salt: str = "") -> Answer:
        """Checks JSON texts against their schemas. A text of None only tries its schema."""
        texts = [(msgspec.json.encode(schema).decode(), text, salt) for schema, text in pairs]
        future = asyncio.wrap_future(self._checkers.submit(msgspec.json.encode(texts)))
        try:
            return await asyncio.wait_for(future, WAIT_SECONDS)
        except TimeoutError:
            raise ApiError(429, "Too many values are waiting to be checked.") from None

    def close(self) -> None:
        self._compilers.close()
        self._checkers.close()

    def _future(self, salt: str, line: bytes) -> Future[Answer]:
        cache, key = self._cache, (salt, line)
        if key not in cache:
            if len(cache) == CACHED_GRAMMARS:
                if not next(iter(cache.values())).done():
                    raise ApiError(429, "Too many new grammars are waiting to be compiled.")
                cache.popitem(last=False)
            cache[key] = self._compilers.submit(line)
        cache.move_to_end(key)
        return cache[key]
