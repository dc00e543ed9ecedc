name: Qwen3-Omni
model_type: qwen3_omni_moe
extends: [qwen3_moe, parts/thinker]
defaults:
  norm_topk_prob: true
