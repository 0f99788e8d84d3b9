"""The ASGI app. A request can only bring pixels: nothing in it is ever opened as a path or URL."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import IO, Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from d2trace import __version__
from d2trace.errors import InputError
from d2trace.runtime.detections import Detections
from d2trace.runtime.outputs import PATCHES
from d2trace.runtime.pool import PredictorPool
from d2trace.runtime.records import to_json
from d2trace.serving import protocol
from d2trace.serving.gate import Call, Gate
from d2trace.serving.limits import Limits
from d2trace.serving.uploads import Upload

_JSON = "application/json"


def create_app(
    artifact: str | os.PathLike[str],
    *,
    name: str = "model",
    limits: Limits | None = None,
    **options: Any,
) -> FastAPI:
    """For any ASGI host. `name` is the model's under /v2; `options` are `workers`, and `load`'s."""
    if not name or "/" in name:
        raise InputError(f"a model's name is part of a URL, and cannot be {name!r}")
    pool = PredictorPool(artifact, **options)
    gate = Gate(pool, limits or Limits())
    signature = pool.signature

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        yield
        pool.close(wait=False)

    # FastAPI's own pages load their scripts from other hosts.
    app = FastAPI(
        title="d2trace", version=__version__, lifespan=lifespan, docs_url=None, redoc_url=None
    )
    for kind in (HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refusal)

    def check_model(model: str, request: Request) -> None:
        if model != name or request.path_params.get("version", "1") != "1":
            raise HTTPException(404, f"this server has only version 1 of the model {name!r}")

    @app.post("/predict")
    async def predict(request: Request, score_threshold: float | None = None) -> Response:
        if signature.side_inputs:
            raise HTTPException(400, f"this model needs proposals: use /v2/models/{name}/infer")

        def parse(upload: Upload) -> Call:
            threshold = _stated_threshold(upload, score_threshold)
            return Call({signature.image.name: upload.file.read()}, threshold, _write_record)

        return await gate.answer(request, parse)

    @app.post("/v2/models/{model}/infer")
    @app.post("/v2/models/{model}/versions/{version}/infer")
    async def infer(model: str, request: Request) -> Response:
        check_model(model, request)

        def parse(upload: Upload) -> Call:
            length = request.headers.get(protocol.JSON_LENGTH)
            asked = protocol.read_request(upload.file.read(), length, signature)

            def write(found: Detections, file: IO[bytes]) -> dict[str, str]:
                if PATCHES in found.outputs and PATCHES in (asked.outputs or [PATCHES]):
                    raise InputError(
                        "the masks of a tiled image are no tensor\n"
                        "  Name the outputs that you want, or use /predict."
                    )
                return protocol.write_answer(name, asked, found.outputs, file)

            return Call(asked.inputs, asked.score_threshold, write)

        return await gate.answer(request, parse)

    @app.get("/v2/models/{model}")
    @app.get("/v2/models/{model}/versions/{version}")
    async def metadata(model: str, request: Request) -> dict[str, Any]:
        check_model(model, request)
        manifest = pool.manifest
        layout = bool(manifest.batch), bool(manifest.batch or manifest.static)
        inputs, outputs = (
            [protocol.described(spec, signature, *layout) for spec in specs if spec.kind != "count"]
            for specs in (signature.inputs, signature.outputs)
        )
        return {
            "name": name,
            "versions": ["1"],
            "platform": protocol.PLATFORMS.get(manifest.format, manifest.format),
            "inputs": inputs,
            "outputs": outputs,
        }

    @app.get("/v2/models/{model}/ready")
    @app.get("/v2/models/{model}/versions/{version}/ready")
    async def model_is_ready(model: str, request: Request) -> dict[str, Any]:
        check_model(model, request)
        return {"name": name, "ready": True}

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    @app.get("/v2/health/live")
    @app.get("/v2/health/ready")
    async def health() -> dict[str, bool]:
        return {"live": True, "ready": True}

    @app.get("/v2")
    async def server() -> dict[str, Any]:
        return {"name": "d2trace", "version": __version__, "extensions": ["binary_tensor_data"]}

    @app.get("/")
    @app.head("/", include_in_schema=False)
    async def welcome() -> dict[str, Any]:
        routes = {
            "POST /predict": "an image file, as the body or in a form: curl -F file=@IMAGE",
            f"POST /v2/models/{name}/infer": "the Open Inference Protocol",
            f"GET /v2/models/{name}": "the model's inputs and outputs",
            "GET /health": "200 while the server runs",
        }
        return {"name": "d2trace", "version": __version__, "routes": routes}

    return app


def _stated_threshold(upload: Upload, in_query: float | None) -> float | None:
    if not (text := upload.fields.get("score_threshold")):
        return in_query
    if in_query is not None:
        raise InputError("score_threshold is both in the URL and in the form\n  Give it once.")
    try:
        return float(text)
    except ValueError:
        raise InputError(f"score_threshold is a number such as 0.7, not {text!r}") from None


def _write_record(found: Detections, file: IO[bytes]) -> dict[str, str]:
    file.write(to_json(found.to_record()).encode())
    return {"Content-Type": _JSON}


async def _refusal(_request: Request, error: Any) -> Response:
    if isinstance(error, RequestValidationError):
        error = HTTPException(
            400, "; ".join(f"{one['loc'][-1]}: {one['msg']}" for one in error.errors())
        )
    advice = "\n  GET / lists the routes and their methods." * (error.status_code in (404, 405))
    return Response(
        to_json({"error": f"{error.detail}{advice}"}), error.status_code, error.headers, _JSON
    )
