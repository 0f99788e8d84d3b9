"""One module as a graph: named tensors in, named tensors out."""
