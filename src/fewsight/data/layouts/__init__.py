"""How labels and splits are laid out on disk."""
