name: Qwen3-MoE
model_type: qwen3_moe
architecture: Qwen3MoeForCausalLM
rank: 2
extends: [qwen3, parts/qwen_experts]
defaults:
  head_dim: removed
  num_experts_per_tok: 8
values:
  window_layers: from_layer(0)
