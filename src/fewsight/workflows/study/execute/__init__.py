"""Runs a study's cells in this process, in local workers or through Slurm."""
