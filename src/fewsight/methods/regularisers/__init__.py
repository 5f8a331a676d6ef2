"""Extra losses that compose with any method that has two full views."""
