"""Loops whose length depends on the image, as loops in the graph.

Converted code hands each `for` and comprehension to a `site`. If `rounds` finds that their number
has no value yet, `loop` traces the body once, with a symbol for all that an earlier round may have
changed: the `slots`. A list or dict that the rounds fill is one of `containers`, and keeps
its items as the `rows` of tensors.
"""
