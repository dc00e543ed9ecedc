"""Quantising a whole Hugging Face model, and undoing that."""
