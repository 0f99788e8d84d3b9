"""`swap_parts(optimize=True)`: the same losses and gradients for less work."""
