"""uvicorn's connection, made to drop a client that neither sends nor reads."""

import asyncio
import math
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

# Each may hold two of the 1024 open files that a process usually gets.
_CROWD = 256
_SHORT_PATIENCE = 5  # seconds, in a crowd or when the server stops


class Connection(H11Protocol):
    """`patience` is in seconds. The time that a client waits for the model does not count."""

    def __init__(self, *args: Any, patience: float, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._patience, self._silent_for = patience, 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch = self.loop.call_later(1, self._each_second)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._silent_for = 0
        super().data_received(data)

    def resume_writing(self) -> None:
        self._silent_for = 0
        super().resume_writing()

    def shutdown(self) -> None:
        self._patience = min(self._patience, _SHORT_PATIENCE)
        super().shutdown()

    def _each_second(self) -> None:
        is_our_turn = (
            self.conn.our_state is h11.SEND_RESPONSE
            and self.conn.their_state is not h11.SEND_BODY
            and not self.transport.get_write_buffer_size()
        )
        self._silent_for = 0 if is_our_turn else self._silent_for + 1
        in_crowd = _SHORT_PATIENCE if len(self.connections) > _CROWD else math.inf
        if self._silent_for > min(self._patience, in_crowd):
            self.transport.abort()
        else:
            self._watch = self.loop.call_later(1, self._each_second)
