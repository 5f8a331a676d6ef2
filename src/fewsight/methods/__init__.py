"""Holds the training objectives, one in each file."""
