name: Qwen3
model_type: qwen3
architecture: Qwen3ForCausalLM
rank: 2
extends: [parts/attention, parts/attention_bias, parts/qk_norms, parts/rotary, parts/qwen_window, parts/swiglu]
defaults:
  head_dim: 128
