"""The error that a failed request raises, before a protocol gives it a JSON form."""

from baton.services.router import ServingError

HUNG_UP = 499  # nginx's status for a client that left

_STATUS_OF_KIND = {"busy": 429, "invalid": 400, "unavailable": 503}


class ApiError(Exception):
    """A failure with an HTTP status. `param` is the request field at fault."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        if self.status == 408:  # the rest of the body may never come
            return {"Connection": "close"}
        return {"Retry-After": "1"} if self.status in (429, 503) else {}


class ContextLengthError(ApiError):
    """A prompt that leaves no room for its output. `tokens` is its length, if that is known."""

    def __init__(self, param: str, detail: str, context: int, tokens: int | None = None) -> None:
        # Clients match on the first sentence.
        message = (
            f"This model's maximum context length is {context} tokens. However, `{param}` {detail}."
        )
        super().__init__(400, message, param=param, code="context_length_exceeded")
        self.tokens, self.most = tokens, context - 1


def bad_field(param: str, problem: str) -> ApiError:
    return ApiError(400, f"`{param}`: {problem}", param=param)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ServingError):
        return ApiError(_STATUS_OF_KIND[error.kind], str(error))
    if isinstance(error, RecursionError):
        return ApiError(400, "The body is nested too deeply.")
    return ApiError(500, "The gateway failed. Its log has the cause.")
