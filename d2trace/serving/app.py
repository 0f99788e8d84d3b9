"""The ASGI app. A request can only bring pixels: nothing in it is ever opened as a path or URL."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from d2trace import __version__
from d2trace.errors import InputError, TooLargeError
from d2trace.runtime.detections import PATCHES
from d2trace.runtime.images import read_image
from d2trace.runtime.predictor import Predictor
from d2trace.runtime.records import to_json
from d2trace.runtime.team import Team
from d2trace.serving import protocol
from d2trace.serving.limits import Limits

_JSON = "application/json"
Work = Callable[[Predictor, bytes], Response]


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
    team, limits = Team(artifact, **options), limits or Limits()
    gate, signature = _Gate(team, limits), team.signature

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        yield
        team.close()

    # FastAPI's own pages load their scripts from other hosts.
    app = FastAPI(
        title="d2trace", version=__version__, lifespan=lifespan, docs_url=None, redoc_url=None
    )
    for kind in (HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refusal)

    def pixels_of(source: Any) -> Any:
        return read_image(source, signature.channels, int(limits.megapixels * 1e6))

    def check_model(model: str, request: Request) -> None:
        if model != name or request.path_params.get("version", "1") != "1":
            raise HTTPException(404, f"this server has only version 1 of the model {name!r}")

    @app.post("/predict")
    async def predict(request: Request, score_threshold: float | None = None) -> Response:
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HTTPException(
                415, "send the file itself as the body, as curl --data-binary @FILE does"
            )
        if signature.side_inputs:
            raise HTTPException(400, f"this model needs proposals: use /v2/models/{name}/infer")

        def work(predictor: Predictor, body: bytes) -> Response:
            found = predictor(pixels_of(body), score_threshold=score_threshold)
            return Response(to_json(found.to_record()), media_type=_JSON)

        return await gate.answer(request, work)

    @app.post("/v2/models/{model}/infer")
    @app.post("/v2/models/{model}/versions/{version}/infer")
    async def infer(model: str, request: Request) -> Response:
        check_model(model, request)

        def work(predictor: Predictor, body: bytes) -> Response:
            asked = protocol.read_request(
                body, request.headers.get(protocol.JSON_LENGTH), signature
            )
            image = pixels_of(asked.inputs.pop(signature.image.name))
            found = predictor(image, **asked.inputs, score_threshold=asked.score_threshold)
            if PATCHES in found.outputs and PATCHES in (asked.outputs or [PATCHES]):
                raise InputError(
                    "the masks of a tiled image are no tensor\n"
                    "  Name the outputs that you want, or use /predict."
                )
            content, headers = protocol.write_answer(name, asked, found.outputs)
            return Response(
                content,
                headers=headers,
                media_type="application/octet-stream" if headers else _JSON,
            )

        return await gate.answer(request, work)

    @app.get("/v2/models/{model}")
    @app.get("/v2/models/{model}/versions/{version}")
    async def metadata(model: str, request: Request) -> dict[str, Any]:
        check_model(model, request)
        manifest = team.manifest
        layout = bool(manifest.batch), bool(manifest.batch or manifest.static)
        inputs, outputs = (
            [protocol.described(spec, signature, *layout) for spec in specs if spec.kind != "count"]
            for specs in (signature.inputs, signature.outputs)
        )
        return {
            "name": name,
            "versions": ["1"],
            "platform": manifest.format,
            "inputs": inputs,
            "outputs": outputs,
        }

    @app.get("/v2/models/{model}/ready")
    @app.get("/v2/models/{model}/versions/{version}/ready")
    async def model_is_ready(model: str, request: Request) -> dict[str, Any]:
        check_model(model, request)
        return {"name": name, "ready": True}

    @app.get("/v2/health/live")
    @app.get("/v2/health/ready")
    async def health() -> dict[str, bool]:
        return {"live": True, "ready": True}

    @app.get("/v2")
    async def server() -> dict[str, Any]:
        return {"name": "d2trace", "version": __version__, "extensions": ["binary_tensor_data"]}

    return app


class _Gate:
    """Lets in as many requests as may wait, before their bodies are read."""

    def __init__(self, team: Team, limits: Limits) -> None:
        self.team, self.limits, self.inside = team, limits, 0

    async def answer(self, request: Request, work: Work) -> Response:
        if self.inside >= self.team.workers + self.limits.queue:
            raise HTTPException(503, "the server is busy; try again", {"Retry-After": "1"})
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HTTPException(415, "send the body without Content-Encoding")
        self.inside += 1
        try:
            body = await asyncio.wait_for(self._body(request), self.limits.upload_seconds)
            return await asyncio.wrap_future(
                self.team.submit(lambda predictor: work(predictor, body))
            )
        except (asyncio.TimeoutError, ClientDisconnect) as error:
            raise HTTPException(
                408, f"the body took over {self.limits.upload_seconds:g} s"
            ) from error
        except InputError as error:
            raise HTTPException(
                413 if isinstance(error, TooLargeError) else 400, str(error)
            ) from error
        except Exception as error:
            logging.getLogger("d2trace").exception("the model failed")
            raise HTTPException(500, "the model failed; the server's log says why") from error
        finally:
            self.inside -= 1

    async def _body(self, request: Request) -> bytes:
        body, stated = bytearray(), request.headers.get("content-length", "")
        self._check_length(int(stated) if stated.isdecimal() else 0)
        async for chunk in request.stream():
            body += chunk
            self._check_length(len(body))
        return bytes(body)

    def _check_length(self, length: int) -> None:
        if length > self.limits.megabytes * 1e6:
            raise TooLargeError(f"the body is over the limit of {self.limits.megabytes:g} MB")


async def _refusal(_request: Request, error: Any) -> Response:
    if isinstance(error, RequestValidationError):
        error = HTTPException(
            400, "; ".join(f"{one['loc'][-1]}: {one['msg']}" for one in error.errors())
        )
    return Response(to_json({"error": error.detail}), error.status_code, error.headers, _JSON)
