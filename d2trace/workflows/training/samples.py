"""Pictures from a training run's own test set, to verify its exports on."""

from typing import Any

from detectron2.data import DatasetCatalog
from detectron2.utils.file_io import PathManager

from d2trace.models.config.loading import load_config
from d2trace.models.info import InputRule
from d2trace.settings import ModelOptions
from d2trace.tracing.state import random_state_kept
from d2trace.verify.samples import read_samples

_COUNT = 4


def samples_of_test_set(config: Any, rule: InputRule, options: dict[str, Any]) -> list[str]:
    """Files from all over the set, with objects if it has any. Raises if they cannot be read."""
    name = load_config(
        config, ModelOptions(overrides=options.get("overrides", ()))
    ).settings.test_set
    if not name:
        return []
    with random_state_kept():
        records = DatasetCatalog.get(name)
    records = [one for one in records if one.get("annotations")] or list(records)
    chosen = records[:: max(len(records) // _COUNT, 1)][:_COUNT]
    files = [PathManager.get_local_path(str(one["file_name"])) for one in chosen]
    read_samples(files, rule, options.get("pixel_range"))
    return files
