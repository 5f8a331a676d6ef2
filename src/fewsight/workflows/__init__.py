"""Holds a file or a folder for each command."""
