"""The JSON body of an error, in OpenAI's form. Routes of other protocols have their own."""

from msgspec import Struct

from baton.services.gateway.errors import ApiError

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ErrorInfo(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(Struct):
    error: ErrorInfo


def error_body(error: ApiError) -> ErrorResponse:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return ErrorResponse(ErrorInfo(error.message, kind, error.param, error.code))
