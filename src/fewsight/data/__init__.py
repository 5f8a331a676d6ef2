"""Sources and layouts, decoding, the image store and batched views."""
