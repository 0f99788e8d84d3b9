"""Side-by-side timing of ways to run one model."""
