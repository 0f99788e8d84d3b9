"""Running artifacts. Never imports detectron2, nor torch unless the format needs it."""
