"""`d2trace tune`: the fastest artifact within a budget of accuracy."""
