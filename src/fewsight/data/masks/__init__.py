"""Masks as labels: pairing them with their images, and telling which value is which class.

``layouts/masks.py`` tells them from images, and ``labelling.py`` is where to start reading.
"""
