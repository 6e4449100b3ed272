"""Refusals, in the shape of OpenAI's errors."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import JSONResponse

from tipguard.errors import TipGuardError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(TipGuardError):
    """A request that gets no reply. `param` names the field at fault, and `code` the cause."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers = status, code, param, headers

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, self.headers)


def server_fault() -> ApiError:
    return ApiError(500, "internal_error", "The server failed to answer. Its log gives the cause.")
