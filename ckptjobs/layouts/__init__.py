"""Rules that rearrange lazy tensors, each stated once for both directions. Nothing here knows a file."""
