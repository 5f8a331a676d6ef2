"""Reads files, archives and Python objects, and caches what was decoded."""
