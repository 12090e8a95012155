"""Errors in OpenAI's shape, which the server's own routes use too, and in Anthropic's."""

from router.conversation import Json
from router.errors import ApiError

_OPENAI_TYPES = {429: "rate_limit_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def error_body(error: ApiError) -> Json:
    usual_type = "invalid_request_error" if error.status < 500 else "server_error"
    return {
        "error": {
            "message": str(error),
            "type": _OPENAI_TYPES.get(error.status, usual_type),
            "param": error.param,
            "code": error.code,
        }
    }


def anthropic_error_body(error: ApiError) -> Json:
    usual_type = "invalid_request_error" if error.status < 500 else "api_error"
    error_type = _ANTHROPIC_TYPES.get(error.status, usual_type)
    return {"type": "error", "error": {"type": error_type, "message": str(error)}}
