"""From a study file to a grid of cells; where cells are kept; and the executors that run them."""
