"""The score threshold, as a constant of the graph that a loader can change."""
