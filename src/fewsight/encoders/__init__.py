"""Anything frozen that turns images into features."""
