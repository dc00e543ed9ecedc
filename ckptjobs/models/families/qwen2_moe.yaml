name: Qwen2-MoE
model_type: qwen2_moe
architecture: Qwen2MoeForCausalLM
rank: 3
extends: [qwen2, parts/qwen_experts, parts/qwen_shared_expert]
defaults:
  qkv_bias: true
  num_experts_per_tok: 4
values:
  window_layers: marks(layer_types, 'sliding_attention', 'full_attention') or both(flipped(every(2)), early_layers)
  early_layers: flipped(from_layer(max_window_layers or 0))
settings:
  add_qkv_bias: bool(qkv_bias)
