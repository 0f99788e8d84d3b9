"""Help for detectron2 training scripts."""
