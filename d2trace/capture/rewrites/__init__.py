"""Traceable stand-ins, one file per detectron2 component."""
