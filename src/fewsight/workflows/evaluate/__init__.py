"""``evaluate`` scores frozen encoders on a split, or on the tasks of a suite."""
