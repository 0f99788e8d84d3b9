"""A captured graph as a module for users, with the model's stages. Needs no detectron2."""
