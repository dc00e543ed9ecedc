name: GLM-4-MoE-Lite
model_type: glm4_moe_lite
architecture: Glm4MoeLiteForCausalLM
extends: deepseek_v3
defaults:
  q_lora_rank: 768
  rms_norm_eps: 1e-5
  first_k_dense_replace: 1
  num_experts_per_tok: 4
  routed_scaling_factor: 1.8
  n_group: 1
  topk_group: 1
settings:
  moe_layer_freq: marks(mlp_layer_types, 'sparse', 'dense') or from_layer(first_k_dense_replace)
