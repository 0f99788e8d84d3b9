"""Backbones and heads as trainable, module-level torch.fx graphs."""
