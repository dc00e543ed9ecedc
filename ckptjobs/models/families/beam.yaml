# Four norms a layer, and a bias on each head's gate. A kind of layer that has no rotary settings is not rotary.
name: Beam
model_type: beam
architecture: BeamForCausalLM
extends:
  [parts/gated_attention, parts/qk_norms, parts/window_by_layer, parts/swiglu, parts/deepseek_experts,
   parts/sigmoid_router, parts/always_paired]
defaults:
  head_dim: 128
  n_shared_experts: removed
  first_k_dense_replace: removed
  num_experts_per_tok: 8
  routed_scaling_factor: 2.5
  n_group: 8
  topk_group: 4 if grouped_routing else 1
  sliding_window: 512
  final_logit_softcapping: 30.0
  rope_parameters.sliding_attention.rope_type: "'default'"
  rope_parameters.sliding_attention.rope_theta: 10000
  rope_parameters.full_attention: null
  rope_parameters.full_attention.rope_type: "'default' if rope_parameters.full_attention else null"
settings:
  position_embedding_type: "'rope'"
  rotary_base: number(rope_parameters.sliding_attention.rope_theta)
  rotary_percent: 1.0
  no_rope_freq: null if rope_parameters.full_attention.rope_theta == rotary_base else flipped(window_layers)
  final_logit_softcapping: number(final_logit_softcapping) if final_logit_softcapping else null
  num_experts: count(num_experts)
  moe_layer_freq: marks(mlp_layer_types, 'sparse', 'dense') or from_layer(3)
  moe_shared_expert_intermediate_size: removed
modules:
  attention:
    rules:
      output_gate_bias.bias: {hf: gate_bias, shape: [heads], cut: rows}
  norm_after_attention:
    rules:
      post_self_attn_layernorm.weight: {hf: post_attention_layernorm.weight, shape: [hidden_size]}
  mlp_norm:
    rules:
      pre_mlp_layernorm.weight: {hf: pre_feedforward_layernorm.weight}
      post_mlp_layernorm.weight: {hf: post_feedforward_layernorm.weight, shape: [hidden_size]}
  shared_experts: removed
