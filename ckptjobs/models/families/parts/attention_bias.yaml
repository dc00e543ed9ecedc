# `attention_bias` gives o_proj a bias too, which Megatron has only if every linear layer has one.
defaults:
  attention_bias: false
settings:
  add_qkv_bias: bool(attention_bias)
unlisted: add_qkv_bias != add_bias_linear
