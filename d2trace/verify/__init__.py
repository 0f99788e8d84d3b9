"""Proof that an artifact finds what eager detectron2 finds."""
