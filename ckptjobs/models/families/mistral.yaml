name: Mistral
model_type: mistral
architecture: MistralForCausalLM
rank: 2
extends: [parts/attention, parts/rotary, parts/window, parts/swiglu]
defaults:
  num_key_value_heads: 8
  sliding_window: 4096
