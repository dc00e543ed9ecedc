# Layers with and without a window differ in their heads. Bridge builds dense and sparse models from other classes,
# whose settings and norms have other names.
name: Gemma 4
model_type: gemma4_text
architecture: Gemma4ForCausalLM
extends: [parts/gemma, parts/qk_norms, parts/two_rotary_bases, parts/shared_experts]
stacked_by_window: true
defaults:
  num_experts_per_tok: removed
  sliding_window: 512
  hidden_size_per_layer_input: 256
  vocab_size_per_layer_input: 262144
  rope_parameters.full_attention.rope_type: "'proportional'"
  rope_parameters.full_attention.partial_rotary_factor: 0.25
values:
  sparse: enable_moe_block
  window_layers: marks(layer_types, 'sliding_attention', 'full_attention') or flipped(every(6))
  global_head: config.global_head_dim or overridden(per_layer_config, 'head_dim') or (512 if per_layer_config == null else kv_channels)
  global_groups: stated_global_groups or overridden(per_layer_config, 'num_key_value_heads') or num_query_groups
  stated_global_groups: config.num_global_key_value_heads if attention_k_eq_v else null
  global_share: number(rope_parameters.full_attention.partial_rotary_factor)
  head: kv_channels if window_layers[layer] else global_head
  groups: num_query_groups if window_layers[layer] else global_groups
  borrows_kv: layer >= layers - num_kv_shared_layers
  k_is_v: attention_k_eq_v and not window_layers[layer]
  width: 2 * ffn_hidden_size if use_double_wide_mlp and borrows_kv else ffn_hidden_size
settings:
  apply_layernorm_1p: false
  qk_layernorm: true if sparse else null  # the dense model has them without being told
  attention_k_eq_v: bool(attention_k_eq_v)
  final_logit_softcapping: number(final_logit_softcapping) if final_logit_softcapping else null
  num_experts: count(num_experts) if sparse else null
  moe_ffn_hidden_size: count(moe_intermediate_size) if sparse else null
  moe_router_topk: count(top_k_experts) if sparse else null
  moe_router_pre_softmax: true
  moe_shared_expert_intermediate_size: count(intermediate_size)
  softmax_scale: 1.0 if sparse else null
  rotary_base: "[local_base, global_base] if sparse else null"
  global_rotary_percent: global_share if sparse else null
  global_head_dim: global_head if sparse else null
  num_global_key_value_heads: global_groups if sparse else null
  scale_embeddings_by_hidden_size: true if not sparse else null
  sliding_window_rope_base: local_base if not sparse else null
  full_attention_rope_base: global_base if not sparse else null
  full_attention_rope_partial_factor: global_share if not sparse else null
  global_kv_channels: global_head if not sparse else null
  num_global_query_groups: global_groups if not sparse else null
  num_kv_shared_layers: num_kv_shared_layers or 0
  use_double_wide_mlp: bool(use_double_wide_mlp)
  per_layer_embed_dim: hidden_size_per_layer_input or 0
  per_layer_embed_vocab_size: count(vocab_size_per_layer_input)
  hetereogenous_dist_checkpoint: use_double_wide_mlp and num_kv_shared_layers > 0
modules:
  attention:
    rules:
      linear_qkv.weight: {when: not borrows_kv and not k_is_v}
  attention_whose_k_is_v:
    when: k_is_v and not borrows_kv
    rules:
      self_attention.linear_qkv.weight:
        hf: "self_attn.{q,k}_proj.weight"
        shape: [{q: heads * head, k: groups * head, v: groups * head}, hidden_size]
        groups: groups
        unused: {v: k}
        cut: rows
  qk_norms:
    when: true
    rules:
      k_layernorm.weight: {when: not borrows_kv}
  attention_that_borrows_kv:  # the published weights hold the unused tensors, and transformers saves none
    megatron: self_attention.
    hf: self_attn.
    when: borrows_kv
    rules:
      linear_qkv.weight:
        hf: q_proj.weight
        unused: {k: zeros, v: zeros}
        or: [{hf: "{q,k,v}_proj.weight"}, {hf: "{q,k}_proj.weight", unused: {v: k}}]
        shape: [{q: heads * head, k: groups * head, v: groups * head}, hidden_size]
        groups: groups
        cut: rows
      k_layernorm.weight: {hf: {}, unused: {all: zeros}, or: {hf: k_norm.weight}, shape: [head]}
  layer_scalar:
    rules:
      layer_scalar: {shape: [1]}
  attention_norm:
    rules:
      input_layernorm.weight: {separate: not in_megatron('.router.')}
  mlp_norm:
    when: not sparse
    rules:
      pre_mlp_layernorm.weight: {hf: pre_feedforward_layernorm.weight, separate: true}
      post_self_attn_layernorm.weight: {hf: post_attention_layernorm.weight, shape: [hidden_size]}
      post_mlp_layernorm.weight: {hf: post_feedforward_layernorm.weight, shape: [hidden_size]}
  sparse_norms:
    when: sparse
    rules:
      self_attention.linear_proj.post_layernorm.weight: {hf: post_attention_layernorm.weight, shape: [hidden_size]}
      pre_shared_expert_layernorm.weight: {hf: pre_feedforward_layernorm.weight, shape: [hidden_size]}
      pre_mlp_layernorm.weight: {hf: pre_feedforward_layernorm_2.weight, shape: [hidden_size], separate: true}
      mlp.post_shared_expert_layernorm.weight: {hf: post_feedforward_layernorm_1.weight, shape: [hidden_size]}
      mlp.post_moe_layernorm.weight: {hf: post_feedforward_layernorm_2.weight, shape: [hidden_size]}
      post_ffn_layernorm.weight: {hf: post_feedforward_layernorm.weight, shape: [hidden_size]}
  router:
    hf: router.
    rules:
      weight: {hf: proj.weight}
      scale: {shape: [hidden_size]}
      per_expert_scale: {shape: [num_experts]}
  experts:
    hf: experts.
    rules:
      linear_fc1.weight: {hf: gate_up_proj, or: removed}
      linear_fc2.weight: {hf: down_proj, or: removed}
  shared_experts: {hf: mlp.}
  per_layer_embeddings:
    in: model
    hf: <root>
    when: per_layer_embed_dim
    rules:
      per_layer_embedding.weight:
        hf: embed_tokens_per_layer.weight
        shape: [per_layer_embed_vocab_size, layers * per_layer_embed_dim]
        cut: rows
      per_layer_model_proj.weight:
        hf: per_layer_model_projection.weight
        shape: [layers * per_layer_embed_dim, hidden_size]
        cut: rows
      per_layer_proj_norm.weight: {hf: per_layer_projection_norm.weight, shape: [per_layer_embed_dim]}
  per_layer_inputs:
    when: per_layer_embed_dim
    rules:
      per_layer_input_gate.weight: {shape: [per_layer_embed_dim, hidden_size]}
      per_layer_projection.weight: {shape: [hidden_size, per_layer_embed_dim]}
      post_per_layer_input_norm.weight: {shape: [hidden_size]}
