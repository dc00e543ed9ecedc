# Linear attention, and latent attention with an indexer and no rotary rows. There are no rules for multi-token
# prediction, where Megatron trains hyper-connections that Hugging Face has no place for.
name: GLM-5-Next
model_type: glm5_next
extends: [parts/latent_attention, parts/swiglu, parts/deepseek_experts, parts/sigmoid_router, parts/hyper_connections]
defaults:
  rms_norm_eps: 1e-5
  first_k_dense_replace: 3
  hc_mult: 4
values:
  root: "'model.language_model.'"
  linear: layer_types[layer] == 'linear_attention'
  has_attention: not linear
  linear_head: linear_key_head_dim
  linear_rows: linear_num_key_heads * linear_head
settings:
  experimental_attention_variant: "'dsa'"
  qk_pos_emb_head_dim: qk_rope_head_dim or 0
  linear_num_key_heads: count(linear_attn_config.num_heads or linear_num_heads)
  linear_key_head_dim: count(linear_attn_config.head_dim or linear_head_dim)
  linear_conv_kernel_dim: count(linear_attn_config.short_conv_kernel_size or linear_conv_kernel_dim)
  activation_func_clamp_value: swiglu_limit
  moe_layer_freq: marks(mlp_layer_types, 'sparse', 'dense') or from_layer(first_k_dense_replace)
wrapper: language_model.
towers:
  visual.: {hf: model.visual.}
modules:
  attention_norm: {when: true}
  linear_attention:
    megatron: inner_layer.self_attention.
    hf: self_attn.
    when: linear
    rules:
      "in_proj.weight.{query,key,value}":
        fused: in_proj.weight
        hf: "{q,k,v}_proj.weight"
        shape: [{q: linear_rows, k: linear_rows, v: linear_rows}, hidden_size]
        cut: rows
      "conv1d.weight.{query,key,value}":
        fused: conv1d.weight
        hf: "{q,k,v}_conv1d.weight"
        shape: [{q: linear_rows, k: linear_rows, v: linear_rows}, 1, linear_conv_kernel_dim]
        cut: rows
      beta_proj.weight: {hf: b_proj.weight, shape: [linear_num_key_heads, hidden_size], cut: rows}
      f_a_proj.weight: {shape: [linear_head, hidden_size]}
      f_b_proj.weight: {shape: [linear_rows, linear_head], cut: rows}
      g_a_proj.weight: {shape: [linear_head, hidden_size]}
      g_b_proj.weight: {shape: [linear_rows, linear_head], cut: rows}
      A_log: {shape: [linear_num_key_heads], cut: rows}
      dt_bias: {shape: [linear_rows], cut: rows}
      out_norm.weight: {hf: o_norm.weight, shape: [linear_head]}
      out_proj.weight: {hf: o_proj.weight, shape: [hidden_size, linear_rows], cut: columns}
  attention: {megatron: inner_layer.self_attention.}
  low_rank_queries: {megatron: inner_layer.self_attention.}
  indexer:
    megatron: inner_layer.self_attention.core_attention.indexer.
    hf: self_attn.indexer.
    when: has_attention
    rules:
      linear_wq_b.weight: {hf: wq_b.weight, shape: [index_n_heads * index_head_dim, q_lora_rank]}
      linear_wk.weight: {hf: wk.weight, shape: [index_head_dim, hidden_size]}
      k_norm.weight: {shape: [index_head_dim], bias: true}
      linear_weights_proj.weight: {hf: weights_proj.weight, shape: [index_n_heads, hidden_size]}
      index_kpool_compress_ape: {shape: [index_kpool, index_head_dim]}
      index_kpool_compress_gate: {shape: [index_head_dim, hidden_size]}
  mlp_norm: {when: sparse}
  mlp:
    megatron: inner_layer.mlp.
    hf: ""
    rules:
      linear_fc1.layer_norm_weight: {hf: post_attention_layernorm.weight, shape: [hidden_size]}
      linear_fc1.weight: {hf: "mlp.{gate,up}_proj.weight"}
      linear_fc2.weight: {hf: mlp.down_proj.weight}
  router: {megatron: inner_layer.mlp.router.}
  router_bias: {megatron: inner_layer.}
  experts: {megatron: inner_layer.mlp.experts.}
  shared_experts: {megatron: inner_layer.mlp.shared_experts.}
