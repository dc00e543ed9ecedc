name: Llama
model_type: llama
architecture: LlamaForCausalLM
rank: 1
extends: [parts/attention, parts/attention_bias, parts/rotary, parts/swiglu]
settings:
  add_bias_linear: bool(mlp_bias)
