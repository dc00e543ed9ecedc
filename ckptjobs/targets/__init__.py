"""The formats that a model can be written in."""
