# Mamba and attention side by side under one norm. The multipliers are settings, and not part of the weights.
name: Falcon-H1
model_type: falcon_h1
architecture: FalconH1ForCausalLM
extends: [parts/attention, parts/rotary, parts/swiglu, parts/mamba, parts/bridge]
defaults:
  rms_norm_eps: 1e-5
  num_key_value_heads: 8
  mamba_d_ssm: mamba_rows
  mamba_d_conv: 4
  mamba_conv_bias: true
  mamba_norm_before_gate: true
values:
  kernel: d_conv or 4
  conv_has_bias: conv_bias != false
settings:
  hetereogenous_dist_checkpoint: true
  mamba_num_heads: count(mamba_n_heads)
  mamba_head_dim: config.mamba_d_ssm // mamba_num_heads if mamba_d_head == 'auto' else count(mamba_d_head)
  mamba_num_groups: count(mamba_n_groups)
  mamba_state_dim: count(mamba_d_state)
  d_conv: count(mamba_d_conv)
  conv_bias: bool(mamba_conv_bias)
  rmsnorm: bool(mamba_rms_norm)
  norm_before_gate: bool(mamba_norm_before_gate)
  embedding_multiplier: embedding_multiplier
  lm_head_multiplier: lm_head_multiplier
  key_multiplier: key_multiplier
  attention_in_multiplier: attention_in_multiplier
  attention_out_multiplier: attention_out_multiplier
  ssm_in_multiplier: ssm_in_multiplier
  ssm_out_multiplier: ssm_out_multiplier
  mlp_multipliers: mlp_multipliers
  ssm_multipliers: ssm_multipliers
unlisted: projectors_bias or mlp_bias or attention_bias or mamba_proj_bias
modules:
  final_norm: {hf: model.final_layernorm.}
  attention_norm:
    rules:
      input_layernorm.weight: removed
      norm.weight: {hf: input_layernorm.weight, shape: [hidden_size]}
  mamba:
    megatron: mamba_mixer.
    hf: mamba.
    rules:
      norm.weight: {when: rmsnorm}
  mlp_norm:
    rules:
      pre_mlp_layernorm.weight: {hf: pre_ff_layernorm.weight}
  mlp: {hf: feed_forward.}
