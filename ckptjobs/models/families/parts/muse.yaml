# The norms are zero-centred on both sides, but for Hugging Face's last. A layer whose rotary base is 0 is not rotary.
extends: [parts/gated_attention, parts/rotary, parts/window_by_layer, parts/swiglu, parts/bridge]
defaults:
  rms_norm_eps: 1e-5
  rope_parameters.rope_theta: 500000
settings:
  apply_layernorm_1p: true
  no_rope_freq: marks(layer_rope_theta, 0, rotary_base)
  softmax_scale: number(qk_scale_factor) * kv_channels ** -0.5
  final_logit_softcapping: number(final_logit_softcapping)
modules:
  final_norm:
    megatron: decoder.final_norm.
    rules:
      weight: {minus_one: true}
  attention_norm:
    rules:
      input_layernorm.weight: {separate: true}
  mlp_norm:
    rules:
      pre_mlp_layernorm.weight: {hf: pre_feedforward_layernorm.weight, separate: true}
