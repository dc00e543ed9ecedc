"""Meta's `torch_checkpointing`: a file for each item and rank, and `metadata.pkl`."""
