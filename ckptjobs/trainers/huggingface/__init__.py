"""Hugging Face folders. Their names on disk are the ones through which every other trainer's are converted."""
