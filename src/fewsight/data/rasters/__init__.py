"""Rasters of any size: reading them in windows, laying tiles over them, and keeping their place on Earth."""
