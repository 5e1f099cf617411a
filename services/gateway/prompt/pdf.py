"""Gets the text of PDFs from child processes, and keeps it for a conversation's later turns."""

import asyncio
import hashlib
import signal
import subprocess
import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from baton.services.gateway.offload import offload
from baton.services.gateway.prompt import pdf_child
from baton.services.gateway.tenants import current_tenant

_CHILDREN = 2
_CACHED_FILES, _CACHED_CHARACTERS = 1024, 2**24


class PdfText(NamedTuple):
    text: str = ""
    problem: str = ""  # why there is no text


class PdfReader:
    """Extracts the text of PDFs in child processes, and caches it for each tenant.

    Use it on one event loop. A read that is cancelled leaves the queue.
    """

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_CHILDREN, "pdf")
        self._cache: OrderedDict[tuple[str, bytes], PdfText] = OrderedDict()

    async def read(self, encoded: str) -> PdfText:
        """The text of a PDF in base64."""
        digest = await offload(lambda: hashlib.sha256(encoded.encode()).digest(), len(encoded))
        # The cache is per tenant, or a quick answer would show which files others have sent.
        cache, key = self._cache, (current_tenant.get().cache, digest)
        if key not in cache:
            cache[key] = await asyncio.wrap_future(self._threads.submit(_extract, encoded))
            size = sum(len(each.text) for each in cache.values())
            while len(cache) > _CACHED_FILES or size > _CACHED_CHARACTERS:
                size -= len(cache.popitem(last=False)[1].text)
        cache.move_to_end(key)
        return cache[key]


def _extract(encoded: str) -> PdfText:
    child = subprocess.run(
        [sys.executable, "-P", pdf_child.__file__],
        input=encoded.encode(),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # pypdf would quote the client's file there
        start_new_session=True,  # Ctrl-C is for the parent
        check=False,
    )
    if child.returncode == 0:
        return PdfText(child.stdout.decode())
    if child.returncode == pdf_child.REFUSED:
        return PdfText(problem=child.stdout.decode())
    if child.returncode == -signal.SIGALRM:
        return PdfText(problem=f"it took more than {pdf_child.SECONDS} s to read")
    return PdfText(problem="its reader failed, perhaps for lack of memory")
