"""Fitting and scoring the heads that give a map of each image: those of anomalies and of masks."""
