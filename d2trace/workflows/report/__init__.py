"""The HTML report of `trace`, `verify`, `eval` and `tune`."""
