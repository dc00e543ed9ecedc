"""Trainers that save a PyTorch state dict in shards: through DCP, or as a file for each rank."""
