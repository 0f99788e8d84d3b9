"""The whole detector as one graph: image in, named tensors out."""
