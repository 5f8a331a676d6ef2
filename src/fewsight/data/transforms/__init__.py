"""Resizes images, and makes random views of them in batches."""
