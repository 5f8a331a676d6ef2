"""``curate`` draws a balanced subset of a pool."""
