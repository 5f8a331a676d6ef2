"""``inspect`` says what is in a data set, and what in it would mislead."""
