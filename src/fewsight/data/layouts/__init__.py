"""How images, labels and splits are laid out on disk. Each reader returns a ``Listing``, and decodes nothing.

``path`` tells folders, tables and archives apart. ``folder`` tries the layouts in ``benchmarks``, and else
reads the subfolders' names and the tables among the images. ``table`` reads a table that is named as DATA.
"""
