extends: parts/mlp
settings:
  swiglu: true
limits:
  hidden_act is <hidden_act>, but this family's Megatron layout is for silu: hidden_act not in [null, 'silu', 'swish']
