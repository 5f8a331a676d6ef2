"""TRANSITION: goes when its users have moved."""

from fewsight.encoders.base import POOLINGS, Pooling, split_pooling  # noqa: F401
