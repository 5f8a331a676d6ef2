"""Turns a study file into cells that are known to work."""
