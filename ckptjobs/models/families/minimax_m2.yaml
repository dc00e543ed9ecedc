name: MiniMax-M2
model_type: minimax_m2
architecture: MiniMaxM2ForCausalLM
extends: [mixtral, parts/partial_rotary, parts/sigmoid_router]
defaults:
  head_dim: 128
  rms_norm_eps: 1e-6
  rope_parameters.rope_theta: 5e6
  rope_parameters.partial_rotary_factor: rotary_dim / kv_channels if rotary_dim else 1
  num_experts_per_tok: 8
values:
  own_norms: in_megatron('.q_layernorm.')
settings:
  window_size: removed
  qk_layernorm: true
  spec: ["'slime_plugins.models.minimax_m2'", "'get_minimax_m2_layer_spec'"]
server_keys:
  topk_method: removed
  use_routing_bias: true
  use_qk_norm: true
  rotary_dim: int(kv_channels * rotary_percent)
modules:
  qk_norms:  # over all heads at once
    megatron: self_attention.
    hf: self_attn.
    when: own_norms
    rules:
      q_layernorm.weight: {hf: q_norm.weight, shape: [heads * head], cut: rows}
      k_layernorm.weight: {hf: k_norm.weight, shape: [groups * head], cut: rows}
  slime_qk_norms:
    megatron: self_attention.
    hf: self_attn.
    when: not own_norms
    rules:
      q_norm.weight: {shape: [heads * head]}
      k_norm.weight: {shape: [groups * head]}
  router_bias:
    rules:
      mlp.router.expert_bias: {hf: block_sparse_moe.e_score_correction_bias}
