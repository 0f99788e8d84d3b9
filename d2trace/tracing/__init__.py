"""Tracing tools that need only torch. The one home of torch version checks and private imports."""
