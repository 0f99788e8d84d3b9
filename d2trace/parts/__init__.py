"""One module of a model as an artifact: named tensors in, named tensors out."""
