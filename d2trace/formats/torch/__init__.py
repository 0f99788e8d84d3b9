"""The formats that torch itself runs."""
