"""A whole detector as one graph: an image in, named tensors out."""
