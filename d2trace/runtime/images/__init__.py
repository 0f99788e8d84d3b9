"""From files and arrays to the pixels that a graph takes."""
