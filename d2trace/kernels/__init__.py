"""Operators that do less work than torch's for the same result, in exports and in training."""
