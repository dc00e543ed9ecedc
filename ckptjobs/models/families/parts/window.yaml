# Sliding-window attention in every layer. Megatron counts the tokens before the current one.
values:
  window: sliding_window
settings:
  window_size: "[count(window) - 1, 0] if window else null"
