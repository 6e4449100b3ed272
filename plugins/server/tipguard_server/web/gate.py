"""Who may call the server: checks of the key, the host and the origin, ahead of every route."""

import base64
import hmac
import ipaddress

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tipguard_server.errors import ApiError

SAFETY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def is_loopback(host: str) -> bool:
    """Whether a name or an address can only mean this machine. No name is looked up."""
    try:
        return ipaddress.ip_address(host.removeprefix("[").removesuffix("]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _without_port(host: str) -> str:
    name, colon, port = host.rpartition(":")
    return name if colon and port.isdecimal() else host


def _from_another_origin(scope: Scope, headers: Headers) -> bool:
    if scope["method"] == "GET" and scope["path"] == "/" and headers.get("sec-fetch-mode") == "navigate":
        return False  # a link to the dashboard
    if "sec-fetch-site" in headers:  # the browser's own verdict, which holds behind a proxy too
        return headers["sec-fetch-site"] not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")


def _offered_key(headers: Headers) -> bytes:
    """A bearer token, or the password that a browser asked its user for."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(value).partition(b":")[2]
        except ValueError:
            return b""
    return value.strip().encode("latin-1") if scheme.lower() == "bearer" else b""


class Gate:
    """Refuses what should not reach the app, and adds the safety headers to every response."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._key = None if api_key is None else api_key.encode()

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        if _from_another_origin(scope, headers):
            message = "Web pages from other origins cannot call this server. Call it from your back end."
            return ApiError(403, "forbidden_origin", message)
        if self._key is None:
            # A page whose own name is made to resolve to this machine passes for the same origin.
            if not is_loopback(_without_port(headers.get("host", ""))):
                message = "To call this server by a name other than localhost, start it with an API key."
                return ApiError(403, "forbidden_host", message)
        elif scope["path"] != "/healthz" and not hmac.compare_digest(_offered_key(headers), self._key):
            message = (
                "The API key is missing or wrong. Send `Authorization: Bearer KEY`; in a browser, give the "
                "key as the password, with any user name."
            )
            challenge = {"WWW-Authenticate": 'Basic realm="TipGuard: the password is the API key"'}
            return ApiError(401, "invalid_api_key", message, headers=challenge)
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SAFETY_HEADERS)
            await send(message)

        refusal = self._refusal(scope)
        await (self._app if refusal is None else refusal.response())(scope, receive, send_safely)
