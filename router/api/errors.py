"""Errors in the shape that OpenAI's clients read, which the server's own routes use too."""

from router.errors import ApiError
from router.request import Json


def error_body(error: ApiError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    kind = "rate_limit_error" if error.status == 429 else kind
    fields = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return {"error": fields}
