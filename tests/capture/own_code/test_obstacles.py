"""What a user is told about code that cannot be traced."""

import pytest

import d2trace
from tests.capture.own_code import models


def message_for(cls):
    with pytest.raises(d2trace.TraceError) as raised:
        d2trace.trace(models.built(cls))
    return str(raised.value)


def test_one_run_lists_every_obstacle_with_its_line_and_a_change():
    message = message_for(models.ManyObstacles)
    assert message.startswith("4 places") and message.count("# obstacle") == 4
    for advice in ("torch's function", "all rows at once", "torch.where", "a fixed amount"):
        assert advice in message
    assert message.count('register_rewrite("tests.capture.own_code.models:') == 1


def test_an_unknown_cause_keeps_the_text_of_torch():
    message = message_for(models.Broken)
    assert "RuntimeError: a and b must have same reduction dim" in message
    assert "torch.ones(5, 5)" in message
