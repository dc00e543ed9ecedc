"""What a model's class says of its tensors and settings. Only this package imports transformers."""
