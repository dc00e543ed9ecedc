name: DeepSeek-V3
model_type: deepseek_v3
architecture: DeepseekV3ForCausalLM
rank: 2
extends: [parts/latent_attention, parts/swiglu, parts/deepseek_experts, parts/sigmoid_router, parts/mtp]
defaults:
  num_key_value_heads: num_attention_heads
  q_lora_rank: 1536
  first_k_dense_replace: 3
  num_experts_per_tok: 8
  routed_scaling_factor: 2.5
  n_group: 8
  topk_group: 4 if grouped_routing else 1
server_keys:
  first_k_dense_replace: index(moe_layer_freq, 1)
  moe_layer_freq: 1
