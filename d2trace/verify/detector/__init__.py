"""A whole detector as the subject of verification."""
