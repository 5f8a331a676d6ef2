"""Moved to ``intervals``."""

from fewsight.stats.intervals import jackknife_interval

__all__ = ["jackknife_interval"]
