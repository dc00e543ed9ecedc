"""What works on the tensors of a running model."""
