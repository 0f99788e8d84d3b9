"""The demo model's weights, and a picture to try it on."""
