"""A checkpoint's tensors beside an origin: their prefix, vocabulary, dtypes and adapters."""
