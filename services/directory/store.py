"""Runs Lua scripts on a Redis that may be unavailable."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any

import redis
from redis.asyncio.connection import AbstractConnection, ConnectionPool
from redis.exceptions import RedisError

from baton.proto.errors import SetupError
from baton.services.directory.scripts import preamble

CALL_SECONDS = 2.0

_log = logging.getLogger(__name__)


class RedisUnavailableError(Exception):
    """Redis failed a script or did not answer in time. The script may have run all the same."""


def check_redis(url: str) -> None:
    """Raises SetupError unless Redis answers, for commands that should not wait for it."""
    try:
        with redis.Redis.from_url(
            url, protocol=2, socket_timeout=5, socket_connect_timeout=5
        ) as client:
            client.ping()
    except (RedisError, OSError, ValueError) as error:  # the URL may hold a password
        raise SetupError(f"cannot use the Redis at --redis-url: {error}") from error


class Store:
    """Runs scripts under a deadline, and logs when Redis fails and when it recovers."""

    def __init__(self, url: str, namespace: str) -> None:
        self._preamble = preamble(namespace)
        self.unavailable = False  # True if the last call failed
        # Our own pool of connections, because redis-py's takes longer over a call than Redis does.
        self._idle: list[AbstractConnection] = []
        try:
            # The client's own timeout is off because on Python 3.11 it can swallow a cancellation.
            pool = ConnectionPool.from_url(url, protocol=2, socket_timeout=None)
        except ValueError as error:
            raise SetupError(f"--redis-url is not valid: {error}") from error
        self._new_connection: Callable[[], AbstractConnection] = pool.make_connection

    async def run(
        self, script: bytes, *args: bytes | str | int, seconds: float = CALL_SECONDS
    ) -> Any:
        """Runs `script`, which must be idempotent: a broken connection makes it run again."""
        try:
            async with asyncio.timeout(seconds):
                # Not EVALSHA: a Redis that has just restarted would need two more round trips.
                result = await self._call("EVAL", self._preamble + script, 0, *args)
        except (RedisError, OSError) as error:
            reason = str(error) or f"no answer in {seconds:g} s"
            if not self.unavailable:
                _log.warning("Redis is unavailable; going on without it and retrying: %s", reason)
            self.unavailable = True
            raise RedisUnavailableError(reason) from error
        if self.unavailable:
            _log.info("Redis is available")
        self.unavailable = False
        return result

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().disconnect()

    async def _call(self, *words: bytes | str | int) -> Any:
        connection = self._idle.pop() if self._idle else self._new_connection()
        try:
            if connection.is_connected:
                with contextlib.suppress(redis.ConnectionError):  # Redis may have closed it since
                    return await _exchange(connection, words)
            return await _exchange(connection, words)
        except redis.ResponseError:
            # After a failover the old primary answers READONLY and keeps its connections open.
            # Only a new connection follows the address to the new primary.
            stale, self._idle = [connection, *self._idle], []
            for each in stale:
                await each.disconnect(nowait=True)
            raise
        finally:
            self._idle.append(connection)


async def _exchange(connection: AbstractConnection, words: tuple[bytes | str | int, ...]) -> Any:
    """Sends one command, connecting if need be. Any failure disconnects, leaving no stale reply."""
    await connection.send_command(*words)
    return await connection.read_response()
