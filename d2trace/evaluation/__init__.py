"""Measuring artifacts: COCO AP, and adapters for detectron2's evaluators and Visualizer."""
