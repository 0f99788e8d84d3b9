"""Export a verified artifact whenever training saves a checkpoint."""

import logging
import time
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.engine import HookBase, hooks
from detectron2.utils import comm

import d2trace
from d2trace.errors import InputError, first_line
from d2trace.models.copies import cpu_copy, unwrapped
from d2trace.models.handed_over import weights_record
from d2trace.workflows.export import check_live_export
from d2trace.workflows.training.background import Background
from d2trace.workflows.training.samples import samples_of_test_set

# Under detectron2's logger, which training scripts have already pointed at the screen and log.txt.
_log = logging.getLogger("detectron2.d2trace")
_FINAL = "model_final"


class ExportHook(HookBase):
    """Writes `output`/model_0004999/ and so on, then `output`/model_final/, on the main process.

    It also exports model_best/ whenever `BestCheckpointer` saves one. Each outcome goes to the
    run's metrics. A failed export is logged and training goes on. If the final one or the latest
    best one failed, its error is raised once training and all other hooks are done.

    Args:
        config: the training config.
        period: iterations between exports, or 0 for the final one only. By default, the config's
            checkpoint period.
        output: by default, export/ in the config's output folder.
        background: export in another process, so that training only waits for a copy of the model.
        options: passed to `d2trace.export`, such as `format`. By default `sample_images` are
            from the config's test set.
    """

    def __init__(
        self,
        config: Any,
        period: int | None = None,
        output: Any = None,
        *,
        background: bool = False,
        **options: Any,
    ) -> None:
        is_yaml = "SOLVER" in config
        if period is None:
            period = (
                config.SOLVER.CHECKPOINT_PERIOD if is_yaml else config.train.checkpointer.period
            )
        if period < 0:
            raise InputError(f"the export period must be 0 or more, not {period}")
        self._checkpoints = Path(config.OUTPUT_DIR if is_yaml else config.train.output_dir)
        self._output = self._checkpoints / "export" if output is None else Path(output)
        # Now, rather than hours into training.
        self._info = check_live_export(config, self._output, options)
        self._averaged = self._info.evaluates_ema
        self._config, self._period, self._options = config, period, options
        self._background = Background() if background else None
        self._best: dict[str, Any] = {}  # By name: the iteration and score that were last exported.
        self._errors: dict[str, Exception] = {}  # Of the exports that the user will ship.
        self._is_last = True

    def before_train(self) -> None:
        if self._averaged and not hasattr(unwrapped(self.trainer.model), "ema_state"):
            raise InputError(
                "the config evaluates EMA weights, and the model has no `ema_state` to take them "
                "from\n  Leave out ExportHook, and export a checkpoint with `d2trace trace`."
            )
        # After the checkpoints, before the metrics are written, and an error of ours comes last.
        others = [hook for hook in self.trainer._hooks if hook is not self]
        writers = [hook for hook in others if isinstance(hook, hooks.PeriodicWriter)]
        others = [hook for hook in others if hook not in writers]
        self._is_last = not writers
        last = [hooks.CallbackHook(after_train=lambda _: self._raise())] if writers else []
        self.trainer._hooks = [*others, self, *writers, *last]
        for hook in last:
            hook.trainer = self.trainer
        is_wanted = "sample_images" not in self._options and self._options.get("verify", True)
        if is_wanted and comm.is_main_process():
            self._take_samples()

    def after_step(self) -> None:
        if not comm.is_main_process():
            return
        done, started = self.trainer.iter + 1, time.monotonic()
        names = self._new_best()
        if done >= self.trainer.max_iter:
            names.append(_FINAL)
        elif self._period and done % self._period == 0:
            names.append(f"model_{self.trainer.iter:07d}")
        self._collect()
        for name in names:
            self._begin(name)
            self._collect()
        if names:
            _log.info("Training waited %.2f s for the export", time.monotonic() - started)

    def after_train(self) -> None:
        # The last evaluation may have found a better one.
        for name in self._new_best() if comm.is_main_process() else ():
            self._begin(name)
        self._collect(wait=True)
        if self._is_last:
            self._raise()

    def _raise(self) -> None:
        for error in self._errors.values():
            raise error

    def _take_samples(self) -> None:
        try:
            found = samples_of_test_set(self._config, self._info.rule, self._options)
        except Exception as error:  # A data set is the user's code, and exports can do without.
            _log.warning("Exports are verified without test images: %s", first_line(error))
        else:
            self._options = {**self._options, "sample_images": found} if found else self._options

    def _new_best(self) -> list[str]:
        names = []
        for hook in getattr(self.trainer, "_hooks", ()):
            if isinstance(hook, hooks.BestCheckpointer) and hook.best_iter is not None:
                name, state = hook._file_prefix, (hook.best_iter, hook.best_metric)
                if self._best.get(name) != state:
                    self._best[name] = state
                    names.append(name)
        return names

    def _begin(self, name: str) -> None:
        try:
            model = self.trainer.model
            if self._background or self._averaged:
                model = cpu_copy(unwrapped(model))
            if self._averaged:
                _take_averages(model)
            if self._background is None:
                self._export(model, name)
                self._ended(name, None)
                return
            place = name if name in self._best else _FINAL  # So no other displaces a best one.
            if skipped := self._background.submit(place, name, partial(self._export, model, name)):
                _log.warning("Skipped %s: checkpoints come faster than exports", skipped)
        except Exception as error:  # whatever went wrong, training is worth more
            self._ended(name, error)

    def _export(self, model: Any, name: str) -> None:
        options, checkpoint = dict(self._options), self._checkpoints / f"{name}.pth"
        trusted = options.get("trust_code", False)
        if checkpoint.is_file() and weights_record(model, checkpoint, trusted):
            options["weights"] = checkpoint
        d2trace.export(model, self._output / name, config=self._config, **options)

    def _collect(self, wait: bool = False) -> None:
        for name, error in self._background.advance(wait) if self._background else ():
            self._ended(name, error)

    def _ended(self, name: str, error: Exception | None) -> None:
        if storage := getattr(self.trainer, "storage", None):
            # A key for each export, since writers keep only a key's latest value.
            storage.put_scalar(f"export/{name}", error is None, smoothing_hint=False)
        self._errors.pop(name, None)
        if error is None:
            _log.info("Exported %s", self._output / name)
            return
        _log.error("Could not export %s: %s", self._output / name, str(error) or repr(error))
        if name == _FINAL or name in self._best:
            self._errors[name] = error


def _take_averages(model: Any) -> None:
    """D2Go, detrex and their kin keep them on the model."""
    averages = vars(model).pop("ema_state").state_dict()
    missing = model.load_state_dict(averages, strict=False).missing_keys
    if missing := [name for name, _ in model.named_parameters() if name in missing]:
        raise InputError(f"the model's `ema_state` has no average of {missing[0]}")
