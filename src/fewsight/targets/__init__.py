"""What is to be predicted of each image: one file for each kind of target."""
