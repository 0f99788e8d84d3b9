from functools import partial

import numpy as np

from d2trace.workflows.bench import runners
from d2trace.workflows.bench.timing import race, table


def test_a_contender_that_cannot_load_gives_its_reason_whatever_the_image_size(tmp_path):
    missing = partial(runners.artifact, str(tmp_path / "gone"))
    larger_than_a_pipe = np.zeros((800, 1067, 3), np.uint8)
    results = race({"one": missing}, larger_than_a_pipe, 1, 1, lambda _message: None)
    assert "did not run: InputError" in table(results)
