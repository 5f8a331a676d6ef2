"""``run`` searches for the best predictor that a budget allows."""
