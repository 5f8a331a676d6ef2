"""One module per command, each with a function `command`; they import the library only when called."""
