"""``run --update``: the next model from an earlier one, with a verdict on whether to replace that."""
