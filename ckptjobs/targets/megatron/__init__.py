"""Megatron as a target."""
