name: Qwen2
model_type: qwen2
architecture: Qwen2ForCausalLM
rank: 2
extends: [parts/attention, parts/rotary, parts/qwen_window, parts/swiglu]
settings:
  add_qkv_bias: true
