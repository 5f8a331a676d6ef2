"""``compare`` ranks encoders by cross-validation on a small labelled set."""
