# The two norms after the blocks come from slime's patch to Megatron.
name: GLM-4
model_type: glm4
architecture: Glm4ForCausalLM
extends: [parts/attention, parts/partial_rotary, parts/swiglu]
defaults:
  head_dim: 128
  rope_parameters.partial_rotary_factor: 0.5
  attention_bias: true
  rms_norm_eps: 1.5625e-07
settings:
  add_qkv_bias: bool(attention_bias)
  rotary_interleaved: true
  post_self_attn_layernorm: true
  post_mlp_layernorm: true
  spec: ["'slime_plugins.models.glm4'", "'get_glm_spec'"]
modules:
  norms_after:
    rules:
      post_self_attn_layernorm.weight: {shape: [hidden_size]}
      post_mlp_layernorm.weight: {shape: [hidden_size]}
  mlp:
    rules:
      linear_fc1.weight: {hf: gate_up_proj.weight}
