"""Proof that each side of each branch on data was compared."""
