# Rotary positions, and the kinds of scaling that Megatron has.
defaults:
  rope_parameters.rope_type: "'default'"
  rope_parameters.rope_theta: 10000
  rope_parameters.low_freq_factor: 1.0 if llama3 else null
  rope_parameters.high_freq_factor: 4.0 if llama3 else null
  rope_parameters.original_max_position_embeddings: 8192 if llama3 else null
values:
  scaling: rope_parameters.rope_type
  yarn: scaling == 'yarn'
  llama3: scaling == 'llama3'
  factor: number(rope_parameters.factor or 1)
  original_length: rope_parameters.original_max_position_embeddings
  own_mscale: yarn and rope_parameters.mscale and rope_parameters.mscale_all_dim
  bands: [rope_parameters.low_freq_factor, rope_parameters.high_freq_factor, original_length]
settings:
  position_embedding_type: "'yarn' if yarn else 'rope'"
  rotary_base: int(number(rope_parameters.rope_theta))
  rotary_percent: 1.0
  use_rope_scaling: llama3 or null
  rope_scaling_factor: factor if llama3 else null
  rotary_seq_len_interpolation_factor: (factor if factor % 1 else int(factor)) if scaling == 'linear' else null
  rotary_scaling_factor: factor if yarn else null
  yarn_original_max_position_embeddings: count(original_length or 4096) if yarn else null
  yarn_beta_fast: number(rope_parameters.beta_fast or 32) if yarn else null
  yarn_beta_slow: number(rope_parameters.beta_slow or 1) if yarn else null
  yarn_correction_range_round_to_int: rope_parameters.truncate != false if yarn else null
  mscale: number(rope_parameters.mscale) if own_mscale else null
  mscale_all_dim: number(rope_parameters.mscale_all_dim) if own_mscale else null
beyond_flags:
  <scaling> rotary scaling: scaling not in ['default', 'mrope', 'llama3', 'yarn', 'linear']
  fractional rotary base: rotary_base and rope_parameters.rope_theta % 1 > rope_parameters.rope_theta * 1e-6
  attention_factor of YaRN: yarn and rope_parameters.attention_factor and not is_yarns(rope_parameters.attention_factor, factor)
  bands of rotary scaling: llama3 and bands != [1.0, 4.0, 8192]
