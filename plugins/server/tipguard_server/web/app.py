"""The routes."""

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from fastapi.staticfiles import StaticFiles
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from tipguard_server.dashboard.routes import STATIC, Dashboard
from tipguard_server.errors import ApiError, server_fault
from tipguard_server.protocol.checks import CheckAsk, ModerationAsk
from tipguard_server.protocol.completions import ChatAsk, TextAsk
from tipguard_server.protocol.fields import Json
from tipguard_server.protocol.responses import ResponseAsk, ResponseShapes
from tipguard_server.service import Service
from tipguard_server.telemetry import CountResponses
from tipguard_server.web.answer import Answer
from tipguard_server.web.gate import Gate

CHAT_BOX_TOKENS = 128  # what the dashboard offers first
ROUTES = (
    "/v1/chat/completions, /v1/completions, /v1/responses, /v1/moderations, /v1/checks, /v1/models, "
    "/metrics and /healthz"
)


def _openai(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")
    card = {
        "id": service.settings.name,
        "object": "model",
        "created": service.started,
        "owned_by": "tipguard",
    }

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return Answer(service, await service.admit(await service.read(request, ChatAsk), "chatcmpl"))

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        return Answer(service, await service.admit(await service.read(request, TextAsk), "cmpl"))

    @router.post("/responses")
    async def respond(request: Request) -> Response:
        ask = await service.read(request, ResponseAsk)
        return Answer(service, await service.admit(ask.as_chat(), "resp"), ResponseShapes)

    @router.post("/moderations")
    async def moderate(request: Request) -> Response:
        return JSONResponse(await service.check(await service.read(request, ModerationAsk)))

    @router.post("/checks")
    async def check(request: Request) -> Response:
        return JSONResponse(await service.check(await service.read(request, CheckAsk)))

    @router.get("/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @router.get("/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_model(name)
        return JSONResponse(card)

    return router


def _operations(service: Service) -> APIRouter:
    router = APIRouter()

    @router.api_route("/healthz", methods=["GET", "HEAD"])
    async def health() -> Response:
        if service.engine is None:
            return JSONResponse({"status": "starting"}, 503)
        return JSONResponse({"status": "ok"})

    @router.get("/metrics")
    async def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.monitor.registry), media_type=content_type)

    return router


def _describe(service: Service) -> Json:
    engine, settings = service.engine, service.settings
    values: Json = {"model": settings.name, "mode": settings.mode, "ready": engine is not None}
    values |= {"requests": len(service.jobs), "usual_tokens": min(CHAT_BOX_TOKENS, settings.max_new_tokens)}
    return values | ({"mode": engine.mode, "chats": engine.encode.chats} if engine else {})


async def _as_openai_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        code = error.detail.lower().replace(" ", "_")
        error = ApiError(
            error.status_code, code, f"{error.detail}. This server has {ROUTES}.", None, error.headers
        )
    elif isinstance(error, RequestValidationError):
        error = ApiError(400, "invalid_value", f"{error.errors()[0]['msg']}.")
    return (error if isinstance(error, ApiError) else server_fault()).response()


def _app(*routers: APIRouter) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)  # its documentation pages load outside assets
    for router in routers:
        app.include_router(router)
    app.mount("/static", StaticFiles(directory=STATIC))
    for kind in (ApiError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _as_openai_error)
    return app


def create_app(service: Service) -> ASGIApp:
    dashboard = service.monitor.dashboard.routes(lambda: _describe(service))
    app = _app(_openai(service), _operations(service), dashboard)
    return CountResponses(Gate(app, service.settings.api_key), service.monitor.registry)


def create_viewer(dashboard: Dashboard, api_key: str | None) -> ASGIApp:
    """The dashboard alone, with no model."""
    return Gate(_app(dashboard.routes(dict)), api_key)
