"""TRANSITION: goes when its users have moved."""

pool = None
