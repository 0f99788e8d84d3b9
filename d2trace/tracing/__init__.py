"""Tracing tools that need only torch."""
