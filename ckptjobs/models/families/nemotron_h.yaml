# Each layer is one block, by a pattern: M for Mamba, * for attention, - for an MLP and E for experts.
name: Nemotron-H
model_type: nemotron_h
architecture: NemotronHForCausalLM
extends: [parts/attention, parts/plain_mlp, parts/deepseek_experts, parts/sigmoid_router, parts/mamba]
defaults:
  rms_norm_eps: removed
  first_k_dense_replace: removed
  layer_norm_epsilon: 1e-5
  num_key_value_heads: 8
  head_dim: attention_head_dim or 128
values:
  root: "'model.' if in_hf('model.norm_f.') else 'backbone.'"
  letters: "{'linear_attention': 'M', 'mamba': 'M', 'full_attention': '*', 'attention': '*', 'mlp': '-', 'moe': 'E'}"
  layers: count(len(hybrid_override_pattern), 10000)
  mtp_pattern: spelt(mtp_layers_block_type, letters) or config.mtp_hybrid_override_pattern or '*E'
  kind: hybrid_override_pattern[layer]
  has_mamba: kind == 'M'
  has_attention: kind == '*'
  sparse: kind == 'E'
  has_experts: "'E' in hybrid_override_pattern"
  expert_input: moe_latent_size or hidden_size
  conv_has_bias: use_conv_bias != false
settings:
  hybrid_override_pattern: spelt(layers_block_type, letters) or hybrid_override_pattern
  mtp_hybrid_override_pattern: mtp_pattern if num_nextn_predict_layers else null
  spec: ["'megatron.core.models.mamba.mamba_layer_specs'", "'mamba_stack_spec'"]
  norm_epsilon: number(layer_norm_epsilon)
  position_embedding_type: "'none'"
  squared_relu: true
  mamba_num_heads: count(mamba_num_heads)
  mamba_head_dim: count(mamba_head_dim)
  mamba_num_groups: count(n_groups)
  mamba_state_dim: count(ssm_state_size)
  num_experts: count(n_routed_experts) if has_experts else null
  moe_layer_freq: removed
  moe_ffn_hidden_size: count(moe_intermediate_size) if has_experts else null
  moe_shared_expert_intermediate_size: count(moe_shared_expert_intermediate_size) if has_experts else null
  moe_latent_size: count(moe_latent_size) if moe_latent_size else null
limits:
  mlp_hidden_act is <mlp_hidden_act>, but this family's Megatron layout is for relu2: mlp_hidden_act not in [null, 'relu2']
unlisted: use_bias or mlp_bias or attention_bias or mamba_proj_bias
places:
  mtp: {mtp: true, megatron: mtp.layers.<depth>., hf: mtp.layers.}
  mtp_layer:
    mtp: true
    holds: layer
    count: len(mtp_pattern)
    megatron: mtp.layers.<depth>.mtp_model_layer.layers.<layer>.
    hf: mtp.layers.<depth * len(mtp_pattern) + layer>.
    values: {kind: "mtp_pattern[layer]"}
modules:
  embedding:
    rules:
      embedding.word_embeddings.weight: {hf: embeddings.weight, or: {hf: embedding.weight}}
  final_norm: {hf: <root>norm_f.}
  mamba_norm:
    when: has_mamba
    rules:
      norm.weight: {shape: [hidden_size]}
  attention_norm:
    rules:
      input_layernorm.weight: {hf: norm.weight}
  attention: {hf: mixer.}
  mlp_norm:
    in: layer
    when: kind in '-E'
    rules:
      pre_mlp_layernorm.weight: {hf: norm.weight}
  mlp: {in: layer, hf: mixer., when: kind == '-'}
  router: {in: layer, hf: mixer.gate.}
  router_bias:
    in: layer
    rules:
      mlp.router.expert_bias: {hf: mixer.gate.e_score_correction_bias}
  experts:
    in: layer
    hf: mixer.experts.
    rules:
      linear_fc1.weight: {hf: <expert>.up_proj.weight, or: {hf: up_proj}, shape: [expert_width, expert_input]}
  shared_experts:
    in: layer
    hf: mixer.shared_experts.
    rules:
      linear_fc1.weight: {hf: up_proj.weight, shape: [shared_width, hidden_size]}
  latent_experts:
    megatron: mlp.
    hf: mixer.
    when: sparse and moe_latent_size
    rules:
      fc1_latent_proj.weight: {shape: [moe_latent_size, hidden_size]}
      fc2_latent_proj.weight: {shape: [hidden_size, moe_latent_size]}
  mtp_start:
    in: mtp
    hf: <depth * len(mtp_pattern)>.
    rules:
      enorm.weight: {shape: [hidden_size]}
      hnorm.weight: {shape: [hidden_size]}
      eh_proj.weight: {shape: [hidden_size, 2 * hidden_size], cut: rows}
  mtp_end:
    in: mtp
    hf: <(depth + 1) * len(mtp_pattern) - 1>.
    rules:
      final_layernorm.weight: {shape: [hidden_size]}
