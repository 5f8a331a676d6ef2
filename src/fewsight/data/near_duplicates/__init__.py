"""Finding the images that are copies of one picture, although their pixels differ."""
