"""The routes, the playground's files, and the guards in front of them."""

from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files
from pathlib import PurePath

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.routing import Route

import umbel
from umbel.openai_api.fields import FieldError, Json
from umbel.server.catalogue import Catalogue
from umbel.server.completions import Completions
from umbel.server.errors import HttpError, as_http_error
from umbel.server.exchange import Admission, Endpoint, Handler
from umbel.server.growing import Growing
from umbel.server.guards import HostGuard, KeyGuard
from umbel.server.metrics import Metrics
from umbel.server.responses import Responses
from umbel.server.settings import ServerConfig
from umbel.server.tokenizing import Tokenizing
from umbel.server.trials import GrammarTrials

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # Were a model's text ever taken for markup, it could still run nothing and load nothing.
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def create_app(model: "umbel.LanguageModel", settings: ServerConfig, *, loopback: bool) -> FastAPI:
    """`app.state` has the requests in progress, and the `trials` that must be closed."""
    app = FastAPI(openapi_url=None)  # its documentation pages would load from a CDN
    catalogue, metrics = Catalogue(model, settings.name), Metrics(model)
    admission = app.state.admission = Admission(settings, metrics)
    trials = app.state.trials = GrammarTrials(settings.compile_timeout, model)
    completions = Completions(model, catalogue, metrics, trials)
    tokenizing = Tokenizing(model, catalogue)
    handlers: dict[str, Handler] = {
        "/v1/completions": partial(completions.answer, chat=False),
        "/v1/chat/completions": partial(completions.answer, chat=True),
        "/v1/responses": Responses(model, catalogue, metrics, trials).answer,
        "/tokenize": tokenizing.tokenize,
        "/detokenize": tokenizing.detokenize,
        "/playground/grow": Growing(model, catalogue, metrics, trials).grow,
    }
    for path, handler in handlers.items():
        app.router.routes.append(Route(path, Endpoint(admission, handler), methods=["POST"]))
    app.get("/tokenizer_info")(tokenizing.info)
    _add_reports(app, model, catalogue, metrics, settings.stall_timeout)
    page = playground_files()
    for path, get in page.items():
        app.api_route(path, methods=["GET", "HEAD"])(get)
    app.exception_handler(HTTPException)(_no_route)
    app.exception_handler(umbel.UmbelError)(_engine_ended)

    # The last to be added is the first to see a request. A preflight request has no key.
    # Arguments go by name: older versions of Starlette pass `app` by name, after the others.
    if settings.api_key:
        app.add_middleware(KeyGuard, key=settings.api_key, open_paths={"/health", *page})
    if settings.allow_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allow_origin,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["retry-after"],
        )
    if loopback or settings.allow_host:
        app.add_middleware(HostGuard, settings=settings)
    return app


def _add_reports(
    app: FastAPI,
    model: "umbel.LanguageModel",
    catalogue: Catalogue,
    metrics: Metrics,
    stall_timeout: float,
) -> None:
    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": catalogue.cards()}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        try:
            return JSONResponse(catalogue.card(name))
        except FieldError as error:
            return as_http_error(error).response()

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        seconds = model.statistics().step_seconds  # raises if the engine has ended
        if 0 < stall_timeout < seconds:
            message = (
                f"The engine's step has not ended after {seconds:.0f} seconds (--stall-timeout)."
            )
            return HttpError(503, message, code="stalled").response()
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def report() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)


async def _no_route(request: Request, error: HTTPException) -> Response:
    message = (
        f"There is no {request.method} {request.scope['path']}. This server has "
        "POST /v1/completions, POST /v1/chat/completions, POST /v1/responses and GET /v1/models."
    )
    return HttpError(error.status_code, message, headers=error.headers).response()


async def _engine_ended(_: Request, __: umbel.UmbelError) -> Response:
    return HttpError(503, "The engine has ended. Restart the server.").response()


def _serving(content: bytes, media_type: str) -> Callable[[], Awaitable[Response]]:
    async def get() -> Response:
        return Response(content, media_type=media_type, headers=_HEADERS)

    return get


def playground_files() -> dict[str, Callable[[], Awaitable[Response]]]:
    """By their paths on the server. They are read once, so no request leads to the disk."""
    found = {
        f"/playground/{file.name}": _serving(file.read_bytes(), _TYPES[suffix])
        for file in (files("umbel.server") / "playground").iterdir()
        if (suffix := PurePath(file.name).suffix) in _TYPES
    }
    found["/"] = found.pop("/playground/index.html")
    return found
