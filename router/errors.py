"""Errors, in the shape that OpenAI's clients read."""

from typing import Any


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


class ClientLeft(ApiError):
    """No one reads this one."""

    def __init__(self) -> None:
        super().__init__("The client left.", status=499)
