# Megatron keeps the indexers beside the language model, and does not train them.
name: MiniMax-M3
model_type: minimax_m3_vl
extends: [parts/attention, parts/qk_norms, parts/rotary, parts/shared_experts, parts/sigmoid_router, parts/bridge]
defaults:
  head_dim: 128
  rotary_dim: 64
  rope_parameters.rope_theta: 5e6
  num_experts_per_tok: 4
  routed_scaling_factor: 2.0
  swiglu_limit: 7.0
  index_n_heads: sparse_attention_config.sparse_num_index_heads or 4
  index_head_dim: sparse_attention_config.sparse_index_dim or 128
values:
  root: "'language_model.model.'"
  head_root: "'language_model.'"
  indexed: >-
    layer_types[layer] != 'full_attention' if layer_types
    else sparse_attention_config.sparse_attention_freq and sparse_attention_config.sparse_attention_freq[layer]
settings:
  apply_layernorm_1p: true  # Hugging Face's norms are zero-centred too
  rotary_percent: rotary_dim / kv_channels
  swiglu: false
  quick_geglu: true
  glu_linear_offset: 1.0
  activation_func_clamp_value: number(swiglu_limit)
  ffn_hidden_size: count(dense_intermediate_size)
  moe_layer_freq: marks(mlp_layer_types, 'sparse', 'dense') or marks(moe_layer_freq, 1, 0) or from_layer(0)
  moe_ffn_hidden_size: count(intermediate_size)
  moe_shared_expert_intermediate_size: count(shared_intermediate_size)
  moe_router_topk_scaling_factor: number(routed_scaling_factor)
wrapper: language_model.
towers:
  vision_tower.: {}
  multi_modal_projector.: {}
  patch_merge_mlp.: {}
places:
  indexer: {count: layers, megatron: lightning_indexers.<layer>., hf: <root>layers.<layer>.self_attn.index_}
modules:
  indexer:
    in: indexer
    when: indexed
    rules:
      q_proj.weight: {shape: [index_n_heads * index_head_dim, hidden_size]}
      k_proj.weight: {shape: [index_head_dim, hidden_size]}
      q_norm.weight: {shape: [index_head_dim]}
      k_norm.weight: {shape: [index_head_dim]}
  router: {hf: block_sparse_moe.gate.}
  router_bias:
    rules:
      mlp.router.expert_bias: {hf: block_sparse_moe.e_score_correction_bias}
  experts:
    hf: block_sparse_moe.experts.
    rules:
      linear_fc1.weight: {hf: "<expert>.{w1,w3}.weight", or: removed}
      linear_fc2.weight: {hf: <expert>.w2.weight, or: removed}
  shared_experts: {hf: block_sparse_moe.shared_experts.}
