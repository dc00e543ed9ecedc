"""One module for each command: an `Options` class, and `main(options)`, which gives the exit status."""
