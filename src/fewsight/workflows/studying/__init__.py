"""How ``study`` plans its cells, runs one, and collects what they found."""
