"""Lazy tensors, their dtypes, and the arithmetic on their values."""
