"""The commands, by theme. Each parses its options, calls the function of the same name, and prints."""
