"""Large images, a tile at a time."""
