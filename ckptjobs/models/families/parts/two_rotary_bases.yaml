# One rotary base for the layers with a window, and one for the others.
extends: parts/window_by_layer
defaults:
  rope_parameters.sliding_attention.rope_type: "'default'"
  rope_parameters.sliding_attention.rope_theta: rope_local_base_freq or 10000
  rope_parameters.full_attention.rope_type: rope_parameters.rope_type or 'default'
  rope_parameters.full_attention.rope_theta: rope_parameters.rope_theta or 1e6
values:
  local_base: number(rope_parameters.sliding_attention.rope_theta)
  global_base: number(rope_parameters.full_attention.rope_theta)
settings:
  position_embedding_type: "'rope'"
  rotary_base: [local_base, global_base]
  rotary_percent: 1.0
