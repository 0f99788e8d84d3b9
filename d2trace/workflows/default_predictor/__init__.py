"""A drop-in for detectron2's DefaultPredictor, which runs an export."""
