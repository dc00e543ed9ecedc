# Qwen has a window only if `use_sliding_window` says so.
extends: parts/window_by_layer
defaults:
  use_sliding_window: false
values:
  window: sliding_window if use_sliding_window else null
  window_layers: marks(layer_types, 'sliding_attention', 'full_attention') or from_layer(max_window_layers or 0)
