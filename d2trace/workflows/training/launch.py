"""detectron2's `launch`, made to work on machines without a GPU too."""

import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from detectron2 import engine
from detectron2.engine import defaults
from detectron2.utils import comm

from d2trace.errors import InputError
from d2trace.tracing.patcher import Patcher


def launch(
    main: Callable[..., None],
    processes: int,
    machines: int = 1,
    machine_rank: int = 0,
    url: str = "auto",
    args: tuple[Any, ...] = (),
) -> None:
    """Takes what `detectron2.engine.launch` takes. Without a GPU, processes talk through gloo."""
    if torch.cuda.is_available() or processes * machines == 1:
        engine.launch(main, processes, machines, machine_rank, url, args)
    elif hasattr(comm, "create_local_process_group"):  # This release's launch knows gloo.
        engine.launch(partial(_on_cpu, main), processes, machines, machine_rank, url, args)
    elif machines > 1:
        raise InputError("this detectron2 needs GPUs to train on several machines; use one machine")
    else:
        url = _free_loopback_url() if url == "auto" else url
        torch.multiprocessing.spawn(_gloo_worker, (processes, url, main, args), processes)


def _free_loopback_url() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def _gloo_worker(
    rank: int, processes: int, url: str, main: Callable[..., None], args: tuple[Any, ...]
) -> None:
    dist.init_process_group("gloo", init_method=url, rank=rank, world_size=processes)
    comm._LOCAL_PROCESS_GROUP = dist.group.WORLD
    _on_cpu(main, *args)


def _on_cpu(main: Callable[..., None], *args: Any) -> None:
    # DefaultTrainer gives DDP a GPU index, which DDP refuses for a model on the CPU.
    with Patcher() as patcher:
        wrap = partial(defaults.create_ddp_model, device_ids=None)
        patcher.patch(defaults, "create_ddp_model", wrap)
        main(*args)
    comm.synchronize()  # The main process may still be exporting.
    dist.destroy_process_group()
