name: GPT-OSS
model_type: gpt_oss
architecture: GptOssForCausalLM
extends: [parts/attention, parts/rotary, parts/window_by_layer, parts/experts]
defaults:
  head_dim: 64
  num_key_value_heads: 8
  rope_parameters.rope_theta: 150000
  rms_norm_eps: 1e-5
  attention_bias: true
  sliding_window: 128
  num_experts_per_tok: 4
  swiglu_limit: 7
values:
  sparse: true
  window_layers: marks(layer_types, 'sliding_attention', 'full_attention') or flipped(every(2))
settings:
  add_bias_linear: true
  add_qkv_bias: bool(attention_bias)
  softmax_type: "'learnable'"
  swiglu: false
  quick_geglu: true
  glu_linear_offset: 1.0
  activation_func_clamp_value: number(swiglu_limit)
  num_experts: count(num_local_experts or num_experts)
  ffn_hidden_size: moe_ffn_hidden_size
  moe_ffn_hidden_size: count(intermediate_size)
  moe_router_pre_softmax: false
unlisted: not attention_bias
modules:
  attention:
    rules:
      core_attention.softmax_offset: {hf: sinks, shape: [heads], cut: rows}
  router: {hf: mlp.router.}
  experts:  # stacked, with each one's outputs last, and gate and up outputs in turn
    rules:
      linear_fc1.weight: {hf: gate_up_proj, hf_groups: expert_width, transposed: true, or: removed}
      linear_fc1.bias:
        hf: gate_up_proj_bias
        hf_groups: expert_width
        shape: [{gate: expert_width, up: expert_width}]
        cut: gated_rows
      linear_fc2.weight: {hf: down_proj, transposed: true, or: removed}
      linear_fc2.bias: {hf: down_proj_bias, shape: [hidden_size]}
