"""``run`` for masks and anomalies. Nothing is searched: the budget sets how large the images are seen."""
