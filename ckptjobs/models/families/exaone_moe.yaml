name: EXAONE MoE
model_type: exaone_moe
architecture: ExaoneMoeForCausalLM
extends: [parts/exaone, parts/deepseek_experts, parts/sigmoid_router]
defaults:
  n_shared_experts: removed
  num_shared_experts: 1
  num_experts_per_tok: 8
  routed_scaling_factor: 2.5
settings:
  num_experts: count(num_experts)
  moe_layer_freq: marks(mlp_layer_types, 'sparse', 'dense') or from_layer(first_k_dense_replace)
  moe_shared_expert_intermediate_size: num_shared_experts * moe_ffn_hidden_size or null
modules:
  router_bias:
    rules:
      mlp.router.expert_bias: {hf: mlp.e_score_correction_bias}
