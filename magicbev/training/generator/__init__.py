"""Training the generator: a model from a recipe, its samples, and its loss."""
