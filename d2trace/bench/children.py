"""Keeps a worker process from outliving the one that started it."""

import multiprocessing
import os
import signal
import threading


def end_with_parent() -> None:
    """Call it first in a process of `multiprocessing`. It holds even if the parent is killed."""

    def watch() -> None:
        if (parent := multiprocessing.parent_process()) is not None:
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent reports it
    threading.Thread(target=watch, daemon=True).start()
