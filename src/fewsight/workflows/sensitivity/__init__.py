"""``sensitivity`` tests whether an encoder responds to the cue that should decide."""
