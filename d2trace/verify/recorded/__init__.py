"""Results that were recorded at export as the subject of verification."""
