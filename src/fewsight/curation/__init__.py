"""Features in, indices out: a k-means hierarchy, balanced sampling, near-duplicates and diversity."""
