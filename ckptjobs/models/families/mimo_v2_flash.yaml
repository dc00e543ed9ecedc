# Value heads are narrower than the others. Layers with a window have their own key-value heads, and sinks.
name: MiMo-V2-Flash
model_type: mimo_v2_flash
architecture: MiMoV2FlashForCausalLM
extends: [parts/attention, parts/two_rotary_bases, parts/swiglu, parts/deepseek_experts, parts/sigmoid_router, parts/mtp, parts/bridge]
defaults:
  n_shared_experts: removed
  rms_norm_eps: layernorm_epsilon or 1e-5
  rope_parameters.sliding_attention.rope_theta: swa_rope_theta or 10000
  rope_parameters.sliding_attention.partial_rotary_factor: rotary_percent
  rope_parameters.full_attention.partial_rotary_factor: rope_parameters.partial_rotary_factor or 0.334
values:
  window_layers: marks(layer_types, 'sliding_attention', 'full_attention') or marks(hybrid_layer_pattern, 1, 0)
  windowed: window_layers[layer]
  groups: swa_num_query_groups if windowed else num_query_groups
settings:
  rotary_percent: number(rope_parameters.full_attention.partial_rotary_factor)
  v_head_dim: count(v_head_dim)
  swa_num_query_groups: count(swa_num_key_value_heads or 2 * num_query_groups)
  attention_value_scale: attention_value_scale
  moe_layer_freq: marks(mlp_layer_types, 'sparse', 'dense') or marks(moe_layer_freq, 1, 0) or from_layer(1)
  moe_router_topk_scaling_factor: number(routed_scaling_factor or 1)
beyond_flags:
  key-value heads of window layers, which transformers takes to be twice the others: swa_num_query_groups != 2 * num_query_groups
places:
  mtp: {hf: model.mtp.layers.<depth>., copies: removed}
  mtp_layer:
    hf: model.mtp.layers.<depth>.
    values: {windowed: true}
  mtp_feed_forward:
    hf: model.mtp.layers.<depth>.
    values: {sparse: false}
modules:
  attention:
    rules:
      linear_qkv.weight: {shape: [{q: heads * head, k: groups * head, v: groups * v_head_dim}, hidden_size]}
      linear_proj.weight: {shape: [hidden_size, heads * v_head_dim]}
      core_attention.softmax_offset: {hf: attention_sink_bias, shape: [heads], cut: rows, when: windowed}
  mlp_norm:
    rules:
      pre_mlp_layernorm.weight: {or: {hf: pre_mlp_layernorm.weight}}
  mtp:
    rules:
      final_layernorm.weight: {hf: final_layernorm.weight}
