import logging
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

from d2trace.capture.graph.exporting import exporting


def speak(words):
    logging.getLogger("app").error(words)
    warnings.warn(words, stacklevel=1)
    print(words, file=sys.stderr)


def test_a_capture_silences_its_own_thread_only(caplog, capsys, recwarn):
    stream, filters = sys.stderr, list(warnings.filters)
    with exporting(), ThreadPoolExecutor(1) as other:
        speak("capture")
        other.submit(speak, "other").result()
    speak("after")
    assert caplog.messages == ["other", "after"]
    assert [str(one.message) for one in recwarn if one.filename == __file__] == ["other", "after"]
    assert capsys.readouterr().err.split() == ["other", "after"]
    assert sys.stderr is stream and set(filters) <= set(warnings.filters)
