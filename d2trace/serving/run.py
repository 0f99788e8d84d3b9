"""`d2trace.serve`: the app on uvicorn."""

import os
import socket
import sys
from functools import partial
from ipaddress import ip_address
from typing import Any

from d2trace.errors import InputError, tell
from d2trace.formats.base import require_extra
from d2trace.serving.limits import Limits


def serve(
    artifact: str | os.PathLike[str], *, host: str = "127.0.0.1", port: int = 8000, **options: Any
) -> None:
    """Answer requests until SIGTERM or Ctrl-C, and then give those that have come in 20 s.

    `options` are those of `d2trace.serving.app.create_app`. Port 0 takes any free one.
    """
    require_extra("serve", "fastapi", "uvicorn", "python_multipart")
    import uvicorn

    from d2trace.serving.app import create_app
    from d2trace.serving.connection import Connection

    app, limits = create_app(artifact, **options), options.get("limits") or Limits()
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)[
            0
        ]
        if not 0 <= port < 2**16:
            raise OverflowError("a port is from 0 to 65535")
        # With its protocol named, asyncio sends small answers at once.
        listener = socket.socket(
            family, kind, protocol, socket.create_server(address, family=family).detach()
        )
    except (OSError, OverflowError, UnicodeError) as error:
        raise InputError(
            f"cannot listen on {host}, port {port}: {error}\n  Choose another --host or --port."
        ) from error
    with listener:
        bound, port = listener.getsockname()[:2]
        if not ip_address(bound).is_loopback:
            tell("anyone who can reach this machine can use the server: it has no login and no TLS")
        url = f"http://{f'[{bound}]' if ':' in bound else bound}:{port}"
        print(
            f"serving on {url}\ntry: curl --data-binary @IMAGE {url}/predict",
            file=sys.stderr,
            flush=True,
        )
        # A stalled upload gets its 408 first.
        http: Any = partial(Connection, patience=limits.upload_seconds + 1)
        config = uvicorn.Config(
            app,
            http=http,
            ws="none",
            log_level="warning",
            timeout_graceful_shutdown=limits.stop_seconds,  # type: ignore[arg-type]
        )
        uvicorn.Server(config).run([listener])
