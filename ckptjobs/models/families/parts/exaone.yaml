# In a model with windows, only the layers that have one are rotary.
extends: [parts/attention, parts/qk_norms, parts/rotary, parts/window_by_layer, parts/swiglu, parts/qwen_mtp]
defaults:
  rms_norm_eps: 1e-5
  sliding_window: 4096
  layer_types: null if sliding_window else kinds(from_layer(0), 'full_attention', 'sliding_attention')
values:
  window_layers: marks(layer_types, 'sliding_attention', 'full_attention') or flipped(every(sliding_window_pattern or 4))
settings:
  no_rope_freq: flipped(window_layers) if window else null
places:
  mtp_feed_forward:
    values: {sparse: false}
