"""Solves linear heads for many labellings at once, for permutation tests."""
