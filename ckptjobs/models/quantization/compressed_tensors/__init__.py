"""The formats of the compressed-tensors library, with the arithmetic of llmcompressor on a CPU."""
