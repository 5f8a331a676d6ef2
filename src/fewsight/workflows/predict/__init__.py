"""``predict`` applies a stored predictor to new images."""
