"""Draws a study's tables, figures and page from its results alone."""
