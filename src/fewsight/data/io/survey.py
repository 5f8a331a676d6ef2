"""Goes when encoders/cache.py imports from io.cache."""

from fewsight.data.io.cache import scratch_file

__all__ = ["scratch_file"]
