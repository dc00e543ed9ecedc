"""Folders and files read into lazy tensors, and lazy tensors laid out as files. Nothing here knows a model."""
