# Qwen3-Next and Qwen3.5: most layers have linear attention, and the others have a gate on each head's output.
# slime runs transformers' own linear attention inside Megatron, and once did so for full attention too.
extends: [parts/attention, parts/attention_bias, parts/qk_norms, parts/partial_rotary, parts/swiglu, parts/qwen_mtp]
defaults:
  head_dim: 256
  rope_parameters.partial_rotary_factor: 0.25
  linear_conv_kernel_dim: 4
values:
  linear_layers: marks(layer_types, 'linear_attention', 'full_attention') or flipped(every(full_attention_interval or 4))
  linear: linear_layers[layer]
  copied_attention: in_megatron('.self_attention.self_attn.')
  has_attention: not linear and not copied_attention
  key_rows: linear_num_key_heads * linear_key_head_dim
  value_heads: linear_num_value_heads
  value_rows: value_heads * linear_value_head_dim
settings:
  attention_output_gate: true
  apply_layernorm_1p: true  # Hugging Face's norms are zero-centred too
places:
  mtp_layer:
    values: {linear: false}
modules:
  attention:
    rules:
      linear_qkv.weight:
        hf: {q_proj.weight: [q, gate], k_proj.weight: k, v_proj.weight: v}
        hf_groups: heads
        shape: [{q: heads * head, gate: heads * head, k: groups * head, v: groups * head}, hidden_size]
  copied_norm:
    when: not has_attention
    rules:
      self_attention.input_layernorm.weight: {hf: input_layernorm.weight, shape: [hidden_size]}
  copied_linear_attention:
    megatron: self_attention.linear_attn.
    hf: linear_attn.
    when: linear
    rules:
      A_log: {shape: [value_heads]}
      dt_bias: {shape: [value_heads]}
      conv1d.weight: {shape: [2 * key_rows + value_rows, 1, linear_conv_kernel_dim]}
      norm.weight: {shape: [linear_value_head_dim]}
      out_proj.weight: {shape: [hidden_size, value_rows]}
  copied_attention:
    megatron: self_attention.self_attn.
    hf: self_attn.
    when: copied_attention and not linear
    rules:
      q_proj.weight: {shape: [2 * heads * head, hidden_size], bias: add_qkv_bias}
      k_proj.weight: {shape: [groups * head, hidden_size], bias: add_qkv_bias}
      v_proj.weight: {shape: [groups * head, hidden_size], bias: add_qkv_bias}
      o_proj.weight: {shape: [hidden_size, heads * head]}
      q_norm.weight: {shape: [head]}
      k_norm.weight: {shape: [head]}
