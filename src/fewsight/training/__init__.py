"""Resolves a recipe, sets a training up, and runs the one training loop."""
