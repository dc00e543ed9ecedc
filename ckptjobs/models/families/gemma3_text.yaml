name: Gemma 3
model_type: gemma3_text
architecture: Gemma3ForCausalLM
extends: [parts/gemma, parts/qk_norms, parts/two_rotary_bases, parts/norms_after]
defaults:
  vocab_size: 262208
  sliding_window: 4096
  query_pre_attn_scalar: 256
  rope_parameters.full_attention.factor: rope_parameters.factor
values:
  window_layers: marks(layer_types, 'sliding_attention', 'full_attention') or flipped(every(sliding_window_pattern or 6))
  stretched: rope_parameters.full_attention.rope_type == 'linear'
settings:
  softmax_scale: query_pre_attn_scalar ** -0.5
  rotary_seq_len_interpolation_factor: number(rope_parameters.full_attention.factor) if stretched else null
