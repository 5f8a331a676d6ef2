"""Heads: what is fitted on frozen features and gives scores. PyTorch is imported only when one needs it."""
