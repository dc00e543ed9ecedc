"""Files read into lazy tensors, and lazy tensors laid out as files. Nothing here knows a trainer or a model."""
