"""Stored results to figures, HTML and terminal tables."""
