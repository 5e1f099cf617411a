"""A connection to a Redis that may be away."""

import asyncio
import logging
from typing import Any

import redis
from redis.asyncio import Redis
from redis.exceptions import RedisError

from baton.proto.errors import SetupError
from baton.services.directory.scripts import preamble

CALL_SECONDS = 2.0

_log = logging.getLogger(__name__)


class RedisAwayError(Exception):
    """Redis failed a script or did not answer in time. The script may have run all the same."""


def check_redis(url: str) -> None:
    """For commands that should fail at once rather than wait for Redis."""
    try:
        with redis.Redis.from_url(
            url, protocol=2, socket_timeout=5, socket_connect_timeout=5
        ) as client:
            client.ping()
    except (RedisError, OSError, ValueError) as error:  # the URL may hold a password
        raise SetupError(f"cannot use the Redis at --redis-url: {error}") from error


class Store:
    """Runs scripts under a deadline, and logs when Redis goes and when it returns."""

    def __init__(self, url: str, namespace: str) -> None:
        self._preamble = preamble(namespace)
        self.away = False  # whether the last call failed
        try:
            # The client's own timeout is off because on Python 3.11 it can swallow a cancellation.
            self._redis = Redis.from_url(url, protocol=2, socket_timeout=None)
        except ValueError as error:
            raise SetupError(f"--redis-url is not valid: {error}") from error

    async def run(
        self, script: bytes, *args: bytes | str | int, seconds: float = CALL_SECONDS
    ) -> Any:
        script = self._preamble + script
        try:
            async with asyncio.timeout(seconds):
                # Not EVALSHA: a Redis that has just restarted would need two more round trips.
                result = await self._redis.execute_command("EVAL", script, 0, *args)  # type: ignore[no-untyped-call]
        except (RedisError, OSError) as error:
            reason = str(error) or f"no answer in {seconds:g} s"
            if not self.away:
                _log.warning("Redis is unavailable; going on without it and retrying: %s", reason)
            self.away = True
            raise RedisAwayError(reason) from error
        if self.away:
            _log.info("Redis is available")
        self.away = False
        return result

    async def aclose(self) -> None:
        await self._redis.aclose()
