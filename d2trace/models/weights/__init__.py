"""From a checkpoint to the tensors of a model."""
