"""``study`` runs a grid of trainings over seeds, and draws its tables and figures."""
