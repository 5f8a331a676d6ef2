"""Data sets: listing, decoding and caching images, finding copies, splitting, and making views."""
