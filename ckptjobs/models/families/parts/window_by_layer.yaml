# Sliding-window attention in the layers that `layer_types` names.
extends: parts/window
values:
  window_layers: marks(layer_types, 'sliding_attention', 'full_attention')
settings:
  window_size: "[count(window) - 1, 0] if window and any(window_layers) else null"
  window_attn_skip_freq: window_layers if window_size else null
