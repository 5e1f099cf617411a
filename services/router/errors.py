"""Why a request was not served."""

from typing import Literal

ServingErrorKind = Literal["busy", "invalid", "unavailable"]

NO_ADAPTERS = "no worker serves adapters: start one with --enable-lora"


class ServingError(Exception):
    """A request that cannot be served.

    Its `kind` is "busy" if the queues are full, "invalid" if no worker could ever serve it, and
    "unavailable" if no worker is left for it.
    """

    def __init__(self, kind: ServingErrorKind, message: str) -> None:
        super().__init__(message)
        self.kind: ServingErrorKind = kind
