"""Why a request was not served."""

from typing import Literal

ServingErrorKind = Literal["busy", "invalid", "unavailable"]

NO_ADAPTERS = "no worker serves adapters: start one with --enable-lora"


class ServingError(Exception):
    """busy: queues are full. invalid: no worker could serve it. unavailable: no worker is left."""

    def __init__(self, kind: ServingErrorKind, message: str) -> None:
        super().__init__(message)
        self.kind: ServingErrorKind = kind
