# The experts work in a narrower space, and each residual has a gate. transformers has no causal class for the text alone.
name: Muse Spark
model_type: muse_spark_text
extends: [parts/sigmoid_router, parts/muse, parts/always_paired]
values:
  sparse: true
  expert_input: moe_latent_size
settings:
  expert_tensor_parallel_size: 1
  moe_latent_size: count(moe_hidden_size)
  moe_router_topk_scaling_factor: number(routed_scaling_factor or 1)
modules:
  attention_residual:
    rules:
      self_attn_bda.gate: {hf: post_attention_residual_gate.gate, shape: [hidden_size]}
  mlp_residual:
    in: feed_forward
    rules:
      mlp_bda.gate: {hf: post_feedforward_residual_gate.gate, shape: [hidden_size]}
      mlp_bda.post_norm.weight: {hf: post_feedforward_layernorm.weight, shape: [hidden_size]}
  experts:
    rules:
      linear_fc1.weight: {hf: gate_up_proj, or: removed}
      linear_fc2.weight: {hf: down_proj, or: removed}
  latent_experts:
    in: feed_forward
    megatron: mlp.
    hf: mlp.
    rules:
      fc1_latent_proj.weight: {hf: pre_expert_proj.weight, shape: [moe_latent_size, hidden_size]}
      pre_expert_norm.weight: {shape: [moe_latent_size]}
      experts.post_expert_norm.weight: {shape: [moe_latent_size]}
      fc2_latent_proj.weight: {hf: post_expert_proj.weight, shape: [hidden_size, moe_latent_size]}
