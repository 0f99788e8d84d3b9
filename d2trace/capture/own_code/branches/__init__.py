"""Branches on data, as conditionals in the graph.

`convert` gives each `if` of the model a third path, for a test that has no value yet. On it, `fork`
traces both sides, one after the other, and `joining` merges what they leave behind. The graph stays
flat, with markers around the sides, so that passes need not know; `graph.outline` nests it.
"""
