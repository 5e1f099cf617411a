"""A container's health check: `python -m baton.services.probe URL` exits 0 if the service is ready.

URL is a gateway's http[s]://HOST:PORT/ready, or a worker's tcp://HOST:PORT.
"""

import asyncio
import http.client
import os
import ssl
import sys
from urllib.parse import urlsplit

from baton.services.common.flags import build, variable
from baton.services.common.link import WorkerLink
from baton.services.common.settings import ClusterSettings

SECONDS = 3.0

_TRUE = ("1", "true", "t", "yes", "y", "on")  # as the commands read a switch's variable


def gateway_is_ready(url: str) -> bool:
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=SECONDS)  # never by a proxy
    if parts.scheme == "https":
        # The certificate is for the public name, and this sends nothing secret.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(parts.netloc, timeout=SECONDS, context=context)
    try:
        connection.request("GET", parts.path)
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


async def worker_is_ready(address: str) -> bool:
    names = ("cluster_secret", "cluster_secret_file")
    values: dict[str, object] = {name: os.environ.get(variable(name)) or None for name in names}
    values["insecure"] = os.environ.get(variable("insecure"), "").strip().lower() in _TRUE
    link = WorkerLink(address, SECONDS, build(ClusterSettings, values).secret(create=False))
    try:
        while link.status is None and not link.silent:  # noqa: ASYNC110 (a link has no event)
            await asyncio.sleep(0.02)
        return link.alive
    finally:
        link.close()


if __name__ == "__main__":
    _, url = sys.argv
    ready = gateway_is_ready(url) if url.startswith("http") else asyncio.run(worker_is_ready(url))
    sys.exit(0 if ready else f"{url} is not ready")
