"""``scaling`` fits scaling laws to a table of runs."""
