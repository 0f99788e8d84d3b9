"""What is in a model: its layers, their cost, and how they connect."""
