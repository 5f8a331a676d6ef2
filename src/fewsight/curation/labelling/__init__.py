"""Active learning: what to ask next, how good the labels have made a model, and which of them are wrong."""
