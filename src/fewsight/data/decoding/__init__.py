"""Decodes files and arrays to pixels."""
