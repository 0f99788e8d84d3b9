"""One module as the subject of verification."""
