"""``export`` writes a stored model for other tools."""
