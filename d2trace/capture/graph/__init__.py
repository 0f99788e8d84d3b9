"""Graphs of ATen operators whose sizes have no example value. Needs no detectron2."""
