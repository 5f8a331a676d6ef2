"""Files and arrays to pixels."""
