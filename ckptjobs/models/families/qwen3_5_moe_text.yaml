name: Qwen3.5-MoE
model_type: qwen3_5_moe_text
architecture: Qwen3_5MoeForCausalLM
extends: [qwen3_5_text, parts/qwen_shared_expert]
defaults:
  num_experts_per_tok: 8
settings:
  moe_router_pre_softmax: false
