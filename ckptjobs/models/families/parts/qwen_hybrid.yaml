# Qwen3-Next and Qwen3.5: most layers have linear attention, and the others have a gate on each head's output.
# Megatron's own gated delta net stores its last norm minus 1.
# slime runs transformers' own linear attention inside Megatron, and once did so for full attention too.
extends:
  [parts/attention, parts/attention_bias, parts/qk_norms, parts/partial_rotary, parts/swiglu, parts/qwen_mtp,
   parts/paired]
defaults:
  head_dim: 256
  rope_parameters.partial_rotary_factor: 0.25
  linear_conv_kernel_dim: 4
values:
  linear_layers: marks(layer_types, 'linear_attention', 'full_attention') or flipped(every(full_attention_interval or 4))
  linear: linear_layers[layer]
  own_delta_net: in_megatron('.self_attention.out_norm.')
  copied_attention: in_megatron('.self_attention.self_attn.')
  has_attention: not linear and not copied_attention
  key_heads: config.linear_num_key_heads
  key_rows: key_heads * config.linear_key_head_dim
  value_heads: config.linear_num_value_heads
  value_head: config.linear_value_head_dim
  value_rows: value_heads * value_head
  kernel: config.linear_conv_kernel_dim
settings:
  attention_output_gate: true
  apply_layernorm_1p: true  # Hugging Face's norms are zero-centred too
  experimental_attention_variant: "'gated_delta_net' if own_delta_net else null"
  linear_attention_freq: linear_layers if own_delta_net else null
  linear_num_key_heads: config.linear_num_key_heads if own_delta_net else null
  linear_num_value_heads: config.linear_num_value_heads if own_delta_net else null
  linear_key_head_dim: config.linear_key_head_dim if own_delta_net else null
  linear_value_head_dim: config.linear_value_head_dim if own_delta_net else null
  linear_conv_kernel_dim: config.linear_conv_kernel_dim if own_delta_net else null
saved_keys:
  [linear_num_key_heads, linear_num_value_heads, linear_key_head_dim, linear_value_head_dim, linear_conv_kernel_dim,
   layer_types, full_attention_interval]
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
  attention_norm:
    when: has_attention or own_delta_net
  delta_net:
    megatron: self_attention.
    hf: linear_attn.
    when: linear and own_delta_net
    rules:
      "in_proj.weight.{query,key,value,z,beta,alpha}":
        fused: in_proj.weight
        hf: {in_proj_qkv.weight: [q, k, v], in_proj_z.weight: z, in_proj_b.weight: b, in_proj_a.weight: a}
        shape: [{q: key_rows, k: key_rows, v: value_rows, z: value_rows, b: value_heads, a: value_heads}, hidden_size]
        cut: rows
      "conv1d.weight.{query,key,value}":
        fused: conv1d.weight
        hf: conv1d.weight
        shape: [{q: key_rows, k: key_rows, v: value_rows}, 1, kernel]
        cut: rows
      A_log: {shape: [value_heads], cut: rows}
      dt_bias: {shape: [value_heads], cut: rows}
      out_norm.weight: {hf: norm.weight, shape: [value_head], minus_one: true}
      out_proj.weight: {shape: [hidden_size, value_rows], cut: columns}
  copied_norm:
    when: not has_attention and not own_delta_net
    rules:
      self_attention.input_layernorm.weight: {hf: input_layernorm.weight, shape: [hidden_size]}
  copied_linear_attention:
    megatron: self_attention.linear_attn.
    hf: linear_attn.
    when: linear and not own_delta_net
    rules:
      A_log: {shape: [value_heads]}
      dt_bias: {shape: [value_heads]}
      conv1d.weight: {shape: [2 * key_rows + value_rows, 1, kernel]}
      norm.weight: {shape: [value_head]}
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
