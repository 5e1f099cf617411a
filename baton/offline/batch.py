"""`baton run-batch`: OpenAI's batch files. The output file is also the record of progress."""

import asyncio
import codecs
import fcntl
import gzip
import hashlib
import logging
import os
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from baton.engine.config import EngineConfig
from baton.offline.origin import origin_digest
from baton.proto.errors import SetupError
from baton.services.gateway.api.openai.batches.lines import (
    BatchResult,
    Line,
    read_lines,
    without_repeats,
)
from baton.services.gateway.errors import ApiError, as_api_error
from baton.services.gateway.http.lazy_json import json_pieces
from baton.services.router import ServingError
from baton.settings import OfflineSettings

# An answer's id is this prefix and a digest of the request and of `origin_digest`. The digit is the
# version of that rule.
_ID_PREFIX = "batch_req_1"

_log = logging.getLogger(__name__)


def run_batch(
    model: str, source: Path, target: Path, settings: OfflineSettings, config: EngineConfig
) -> None:
    """Answers the lines of `source` that `target` has no answer for. Exits with 1 if any failed."""
    try:
        if not source.is_file():
            raise SetupError(f"there is no file {source}")
        if target.exists() and (target.samefile(source) or not target.is_file()):
            raise SetupError("--output-file must be a plain file, other than the input")
        origin = origin_digest(model, settings, config)
        ids = [answer_id for answer_id, _ in _lines(source, origin)]
        with _locked(target):
            done = _keep_answers(target, set(ids))
        _log.info("%d requests, of which %d are answered already", len(ids), len(done))
        failed, total = 0, len(ids) - len(done)
        if total:
            lines = (each for each in _lines(source, origin) if each[0] not in done)
            with _locked(target) as output:
                failed = asyncio.run(_answer(model, settings, config, lines, total, output))
    except OSError as error:
        raise SetupError(f"cannot use {error.filename or target}: {error.strerror}") from error
    except KeyboardInterrupt:
        sys.exit("interrupted; the same command goes on from here")
    if failed:
        sys.exit(f"{failed} of {len(ids)} requests failed; the same command tries those again")


def _lines(source: Path, origin: str) -> Iterator[tuple[str, Line]]:
    """Each line that is not blank, with the id of its answer."""
    with gzip.open(source) if source.suffix.lower() == ".gz" else source.open("rb") as raw:
        try:
            for line in without_repeats(read_lines(raw)):
                yield _answer_id(line, origin), line
        except ValueError as error:
            raise SetupError(f"{source} {error}") from error
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise SetupError(f"{source} is not a whole gzip file: {error}") from error


def _answer_id(line: Line, origin: str) -> str:
    try:
        if line.request:
            digest = hashlib.sha256(msgspec.json.encode([origin, line.request])).hexdigest()
            return _ID_PREFIX + digest[:24]
    except RecursionError as error:
        line.request, line.problem = None, str(error)
    return f"{_ID_PREFIX}_line_{line.number}"


def _locked(target: Path) -> BinaryIO:
    output = target.open("ab")
    try:
        fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        output.close()
        raise SetupError(f"another run-batch is writing {target}") from None
    return output


def _keep_answers(target: Path, ids: set[str]) -> set[str]:
    """Removes failures and a half-written last line from the output. Returns the ids left."""
    done, head = set(), f'{{"id":"{_ID_PREFIX}'.encode()
    scratch = target.resolve().with_name(f".{target.name}.{os.getpid()}")
    try:
        with target.open("rb") as old, scratch.open("wb") as new:
            for number, content in enumerate(old, 1):
                data = content.removeprefix(codecs.BOM_UTF8).strip()
                try:
                    row = msgspec.json.decode(data, type=BatchResult)
                except ValueError:
                    torn = not content.endswith(b"\n") and head.startswith(data[: len(head)])
                    if torn or not data:
                        continue
                    raise _foreign(target, number) from None
                if row.id in ids and row.error is None:
                    done.add(row.id)
                    new.write(data + b"\n")
                elif row.error is None or not row.id.startswith(_ID_PREFIX):
                    raise _foreign(target, number)
            new.flush()
            os.fsync(new.fileno())
        scratch.chmod(target.stat().st_mode)
        scratch.replace(target.resolve())
    finally:
        scratch.unlink(missing_ok=True)
    return done


def _foreign(target: Path, number: int) -> SetupError:
    return SetupError(
        f"line {number} of {target} is no answer to a request of the input with these weights "
        "and settings: name another --output-file, or delete that line"
    )


async def _answer(
    model: str,
    settings: OfflineSettings,
    config: EngineConfig,
    lines: Iterator[tuple[str, Line]],
    total: int,
    output: BinaryIO,
) -> int:
    from baton.offline.local import (
        LocalPipeline,  # this imports torch, so the files are checked first
    )

    local, failed = LocalPipeline(model, settings, config), 0

    async def answer(each: tuple[str, Line]) -> None:
        nonlocal failed
        answer_id, line = each
        try:
            if line.request is None:
                raise ApiError(400, line.problem)
            run, formatter = await local.prepare(line.request.url, line.request.body)
            row = line.answered(answer_id, run, formatter.response(await run.choices()))
        except (ApiError, ServingError, RecursionError) as error:
            failure, failed = as_api_error(error), failed + 1
            row = line.failed(answer_id, failure)
            _log.error("line %d: %r", line.number, failure.message)
        output.write(b"".join([*json_pieces(row), b"\n"]))
        output.flush()

    try:
        await local.each(lines, answer, total)
    finally:
        local.pipeline.grammars.close()
    return failed
