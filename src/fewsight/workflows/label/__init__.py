"""``label``: a local page on which a user labels the images that a model asks about."""
