"""Fits models on frozen features, and scores new features with them."""
