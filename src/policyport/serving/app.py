"""The routes of both protocols, as one ASGI application."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.registry import Collector
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from policyport.contract.errors import InputError
from policyport.serving import open_inference, tf_serving
from policyport.serving.bodies import MemoryBudget, Reserve, length_header, read_body, to_json
from policyport.serving.episodes import Episodes
from policyport.serving.issued_states import Advance
from policyport.serving.metrics import Metrics
from policyport.serving.model import VERSION, Model, brief

Endpoint = Callable[[Request], Awaitable[Response]]
Answer = Callable[[Request, Model, Reserve], Awaitable[Response]]

# Handing work to a thread costs more than a small step takes. Longer work would hold up other connections.
_INLINE_SECONDS, _INLINE_BYTES = 1e-3, 2**14
# Parsed JSON takes many times the memory of its text, so large bodies are parsed one at a time.
_LARGE_BYTES, _LARGE_WORK = 2**20, ThreadPoolExecutor(1, "large-bodies")
_CLIENT_LEFT = 499
_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def build_app(
    models: Mapping[str, Model],
    metrics: Metrics,
    advance: Advance,
    collector: Collector | None = None,
    episodes: Episodes | None = None,
) -> Starlette:
    """Build the application. `models` may change at any time: a request keeps the one that it started with.

    Without `episodes`, a request that asks the server to keep its state is refused. The server is then one of
    several replicas, so `advance` waits for another process.
    """
    budget = MemoryBudget()

    def inference(protocol: str, answer: Answer) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            start, model = time.perf_counter(), _find(models, request)
            try:
                with budget.for_request() as reserve:
                    response = await answer(request, model, reserve)
            except (InputError, HTTPException, ClientDisconnect) as error:
                response = await _refusal(request, error)
            metrics.count_request(model.name, protocol, response.status_code, time.perf_counter() - start)
            return response

        return endpoint

    async def work(answer: Callable[..., Response], model: Model, body: bytes, *more: Any) -> Response:
        waits = episodes is None and model.signature.state_pairs
        if model.step_seconds < _INLINE_SECONDS and len(body) < _INLINE_BYTES and not waits:
            return answer(model, body, *more)
        if len(body) < _LARGE_BYTES:
            return await run_in_threadpool(answer, model, body, *more)
        return await asyncio.wrap_future(_LARGE_WORK.submit(answer, model, body, *more))

    async def infer(request: Request, model: Model, reserve: Reserve) -> Response:
        json_bytes = length_header(request, open_inference.JSON_LENGTH)
        body = await read_body(request, reserve)
        return await work(open_inference.infer, model, body, json_bytes, advance, episodes)

    async def predict(request: Request, model: Model, reserve: Reserve) -> Response:
        return await work(tf_serving.predict, model, await read_body(request, reserve), advance)

    def about(describe: Callable[[Model], Any]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            return _json(describe(_find(models, request)))

        return endpoint

    def scrape(request: Request) -> Response:
        return Response(generate_latest(collector or metrics), media_type=_PROMETHEUS_TEXT)

    per_model = [
        ("POST", "/v2", "/infer", inference("v2", infer)),
        ("POST", "/v1", ":predict", inference("tf-serving", predict)),
        ("GET", "/v2", "/ready", about(lambda model: {"name": model.name, "ready": True})),
        ("GET", "/v2", "", about(open_inference.metadata)),
        ("GET", "/v1", "/metadata", about(tf_serving.metadata)),
        ("GET", "/v1", "", about(lambda model: tf_serving.STATUS)),
    ]
    routes = [
        Route(f"{api}/models/{{name}}{version}{verb}", endpoint, methods=[method])
        for method, api, verb, endpoint in per_model
        for version in ("", "/versions/{version}")
    ]
    routes += [
        Route("/v2", _fixed(open_inference.SERVER_METADATA)),
        Route("/v2/", _fixed(open_inference.SERVER_METADATA)),  # as the protocol's OpenAPI file spells it
        Route("/v2/health/live", _fixed({"live": True})),
        Route("/v2/health/ready", _fixed({"ready": True})),
        Route("/metrics", scrape),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _refusal})


def _find(models: Mapping[str, Model], request: Request) -> Model:
    name, version = request.path_params["name"], request.path_params.get("version", VERSION)
    if name not in models:
        raise HTTPException(404, f"There is no model {brief(name)}. This server has: {', '.join(models)}.")
    if version != VERSION:
        raise HTTPException(404, f"{name} has no version {brief(version)}, only {VERSION}.")
    return models[name]


def _fixed(content: Any) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        return _json(content)

    return endpoint


async def _refusal(request: Request, error: Exception) -> Response:
    # Both protocols spell an error alike.
    if isinstance(error, HTTPException):
        return _json({"error": error.detail}, error.status_code, error.headers)
    return _json({"error": str(error)}, _CLIENT_LEFT if isinstance(error, ClientDisconnect) else 400)


def _json(content: Any, code: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content), code, headers, "application/json")
