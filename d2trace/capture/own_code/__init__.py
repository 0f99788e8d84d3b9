"""The user's own inference code: finding it, tracing it soundly, and explaining what stops that."""
