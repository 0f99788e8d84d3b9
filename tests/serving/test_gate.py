"""Turns at the model, and what they leave in memory, without a server."""

import asyncio
import io
import json
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from starlette.exceptions import HTTPException
from starlette.requests import Request

import d2trace
from d2trace.free_memory import release_free_memory
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.runtime.pool import PredictorPool, release_memory
from d2trace.runtime.predictor import Predictor
from d2trace.serving import json_tensors
from d2trace.serving.gate import Call, Gate
from d2trace.serving.limits import Limits
from tests.paths import DATA

V1 = DATA / "v1"


@pytest.fixture(scope="module")
def pool():
    yield (pool := PredictorPool(V1 / "onnx", workers=2, threads=2))
    pool.close()


def answered(gate, parse, count=1, body=b"x"):
    async def receive():
        return {"type": "http.request", "body": body}

    async def together():
        requests = [Request({"type": "http", "headers": []}, receive) for _ in range(count)]
        answers = (gate.answer(request, parse) for request in requests)
        return await asyncio.gather(*answers, return_exceptions=True)

    return asyncio.run(together())


def blank(side):
    return lambda _upload: Call({"image": np.zeros((side, side, 3), np.uint8)}, None, lambda *_: {})


def test_small_images_run_together_and_large_ones_alone(pool, monkeypatch):
    gate, pair, alone = Gate(pool, Limits()), threading.Barrier(2), threading.Lock()
    monkeypatch.setattr(Predictor, "__call__", lambda *_, **__: pair.wait(60))
    assert [one.status_code for one in answered(gate, blank(100), 2)] == [200] * 2

    def large(*_, **__):
        assert alone.acquire(blocking=False)
        threading.Event().wait(0.1)  # room for another to come in
        alone.release()

    monkeypatch.setattr(Predictor, "__call__", large)
    assert [one.status_code for one in answered(gate, blank(3000), 3)] == [200] * 3


def test_a_full_queue_gives_503_and_is_free_again_afterwards(pool):
    gate = Gate(pool, Limits(megabytes=1, queue=1))
    for _ in range(2):
        answers = answered(gate, blank(32), 5, bytes(900_000))
        assert [one.status_code for one in answers] == [200] * 3 + [503] * 2


@pytest.mark.parametrize("kind", [d2trace.InputError, d2trace.errors.TooLargeError, OSError])
def test_no_error_shows_a_folder_of_the_server(pool, kind):
    def parse(_upload):
        raise kind(f"cannot open {V1}/onnx\n  Run: {sys.executable} -m pip install it")

    (error,) = answered(Gate(pool, Limits()), parse)
    assert isinstance(error, HTTPException)
    assert str(V1) not in error.detail and sys.prefix not in error.detail


def test_long_lists_are_read_and_written_in_little_memory():
    image = np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)
    body = json.dumps({"id": '"data": [1]', "data": image.tolist()}).encode()
    tracemalloc.start()
    try:
        content = json_tensors.load(body, len(body))
        values = json_tensors.numbers(content["data"], "uint8")
        assert tracemalloc.get_traced_memory()[1] < 2 * len(body)
    finally:
        tracemalloc.stop()
    assert content["id"] == '"data": [1]' and values.tolist() == image.ravel().tolist()
    json_tensors.write_numbers(image, file := io.BytesIO())
    assert json.loads(file.getvalue()) == values.tolist()


@pytest.mark.parametrize("name", ["onnx", pytest.param("openvino", marks=pytest.mark.slow)])
def test_a_session_gives_back_the_memory_of_a_large_image(name):
    def megabytes():
        return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) / 1000

    predictor = d2trace.load(V1 / name, threads=1)
    wanted = predictor(DEMO_IMAGE).to_record()
    predictor(np.zeros((2000, 2500, 3), np.uint8))
    release_free_memory()
    before = megabytes()
    release_memory(predictor)
    assert megabytes() < before - 100 and predictor(DEMO_IMAGE).to_record() == wanted
