name: Mixtral
model_type: mixtral
architecture: MixtralForCausalLM
rank: 1
extends: [parts/attention, parts/rotary, parts/window, parts/swiglu, parts/experts]
defaults:
  num_key_value_heads: 8
  rope_parameters.rope_theta: 1e6
  rms_norm_eps: 1e-5
settings:
  num_experts: count(num_local_experts or num_experts)
  ffn_hidden_size: moe_ffn_hidden_size
  moe_ffn_hidden_size: count(intermediate_size)
  moe_router_pre_softmax: false
values:
  sparse: true
modules:
  router: {hf: block_sparse_moe.gate.}
  experts:
    hf: block_sparse_moe.experts.
    rules:
      linear_fc1.weight: {hf: "<expert>.{w1,w3}.weight", or: removed}
      linear_fc2.weight: {hf: <expert>.w2.weight, or: removed}
