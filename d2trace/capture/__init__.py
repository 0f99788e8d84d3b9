"""From an eager model, or a part of one, to one graph of ATen operators."""
