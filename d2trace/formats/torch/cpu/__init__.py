"""Optional CPU kernels, put into a graph when it is loaded."""
