# What all Gemmas share. Their norms are zero-centred on both sides, so they are copied.
extends: [parts/attention, parts/attention_bias, parts/mlp, parts/bridge]
defaults:
  head_dim: 256
  num_attention_heads: 8
  num_key_value_heads: 4
  tie_word_embeddings: true
values:
  gelu: hidden_activation or 'gelu_pytorch_tanh'
settings:
  swiglu: false
  geglu: true
  apply_layernorm_1p: true
limits:
  hidden_activation is <gelu>, but this family's Megatron layout is for GELU: gelu not in ['gelu', 'gelu_pytorch_tanh']
