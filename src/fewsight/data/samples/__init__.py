"""Finding the files that together are one image, and the frames of videos."""
