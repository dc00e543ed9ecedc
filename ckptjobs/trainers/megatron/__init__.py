"""Megatron's checkpoints. All formats and degrees read into, and write from, whole tensors under one set of names."""
