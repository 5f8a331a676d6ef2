"""TRANSITION: goes when its users have moved."""

from fewsight.encoders.baselines import GaussianEncoder  # noqa: F401

WIDTH = 768
