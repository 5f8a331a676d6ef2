"""``tile`` cuts large rasters into tiles."""
