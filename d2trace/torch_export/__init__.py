"""torch.export for sizes that have no example value."""
