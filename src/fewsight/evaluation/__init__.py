"""Splits data, makes held-out predictions, and turns them into result rows."""
