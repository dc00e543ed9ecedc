"""Quantised formats: their layouts and their arithmetic."""
