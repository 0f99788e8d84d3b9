"""Export a verified artifact whenever training saves a checkpoint."""

import inspect
import logging
import random
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.engine import HookBase
from detectron2.utils import comm

import d2trace
from d2trace.errors import D2TraceError, InputError

# Under detectron2's logger, which training scripts have already pointed at the screen and log.txt.
_log = logging.getLogger("detectron2.d2trace")


class ExportHook(HookBase):
    """Writes `output`/model_0004999/ and so on, then `output`/model_final/, on the main process.

    A failed export is logged and training goes on. If the final one fails, its error is raised
    once training is over, so register this hook last.

    Args:
        config: the training config.
        period: iterations between exports, or 0 for the final one only. By default, the config's
            checkpoint period.
        output: by default, export/ in the config's output folder.
        options: passed to `d2trace.export`, such as `format` and `sample_images`.
    """

    def __init__(
        self, config: Any, period: int | None = None, output: Any = None, **options: Any
    ) -> None:
        is_yaml = "SOLVER" in config
        if period is None:
            period = (
                config.SOLVER.CHECKPOINT_PERIOD if is_yaml else config.train.checkpointer.period
            )
        if output is None:
            output = Path(config.OUTPUT_DIR if is_yaml else config.train.output_dir) / "export"
        if period < 0:
            raise InputError(f"the export period must be 0 or more, not {period}")
        try:  # Now, rather than hours into training.
            inspect.signature(d2trace.export).bind(None, output, config=config, **options)
        except TypeError as error:
            raise InputError(f"ExportHook: d2trace.export {error}") from error
        self._config, self._period, self._options = config, period, options
        self._output = Path(output)
        self._final_error: Exception | None = None

    def after_step(self) -> None:
        done = self.trainer.iter + 1
        if not comm.is_main_process():
            return
        if done >= self.trainer.max_iter:
            self._final_error = self._export("model_final")
        elif self._period and done % self._period == 0:
            self._export(f"model_{self.trainer.iter:07d}")

    def after_train(self) -> None:
        if self._final_error is not None:
            raise self._final_error

    def _export(self, name: str) -> Exception | None:
        folder = self._output / name
        # `export` works on a copy and forks torch's generator; augmentation draws from these two.
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            d2trace.export(self.trainer.model, folder, config=self._config, **self._options)
        except (D2TraceError, OSError) as error:
            _log.error("Could not export %s: %s", folder, error)
            return error
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
        _log.info("Exported %s", folder)
        return None
