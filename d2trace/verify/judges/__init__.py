"""What counts as the same result."""
