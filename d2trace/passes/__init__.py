"""Graph in, faster graph out; one file per pass."""
