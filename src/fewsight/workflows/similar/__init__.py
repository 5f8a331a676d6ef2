"""``similar`` finds the images of a gallery that are nearest to some others."""
