"""The ways in which ``run`` can win. A new one is a file here and a line in ``registry``."""
