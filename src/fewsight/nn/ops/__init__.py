"""Holds every operation that depends on the hardware."""
