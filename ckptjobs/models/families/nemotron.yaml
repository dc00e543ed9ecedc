# LayerNorm with a bias, zero-centred on both sides, and squared ReLU without a gate.
name: Nemotron
model_type: nemotron
architecture: NemotronForCausalLM
extends: [parts/attention, parts/attention_bias, parts/partial_rotary, parts/plain_mlp]
defaults:
  rms_norm_eps: removed
  norm_eps: 1e-5
  rope_parameters.partial_rotary_factor: 0.5
settings:
  normalization: "'LayerNorm'"
  norm_epsilon: number(norm_eps)
  apply_layernorm_1p: true
  squared_relu: true
  add_bias_linear: bool(mlp_bias)
limits:
  hidden_act is <hidden_act>, but this family's Megatron layout is for relu2: hidden_act not in [null, 'relu2']
