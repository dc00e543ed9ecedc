# Attention over compressed keys, and a hyper-connection around each block. These are the published weights' names;
# transformers saves a few others, under `model.`.
name: DeepSeek-V4
model_type: deepseek_v4
architecture: DeepseekV4ForCausalLM
extends: [parts/swiglu, parts/shared_experts, parts/mtp, parts/hyper_connections]
defaults:
  n_shared_experts: 1
  num_experts_per_tok: 6
  scoring_func: "'sqrtsoftplus'"
  rope_theta: 10000
  compress_rope_theta: 160000
  qk_rope_head_dim: int(head_dim * (partial_rotary_factor or 0.125))
values:
  root: "'model.' if in_hf('model.layers.') else ''"
  yarn: rope_scaling.type == 'yarn' or rope_parameters.compress.rope_type == 'yarn'
  ratios: "{'sliding_attention': 0, 'compressed_sparse_attention': 4, 'heavily_compressed_attention': 128}"
  ratio: csa_compress_ratios[layer]
  overlap: 2 if ratio == 4 else 1
  hashed: layer < moe_num_hash_layers
  sparse: true
  index_head: dsa_indexer_head_dim
settings:
  num_attention_heads: count(num_attention_heads, 4096)
  multi_latent_attention: true
  qk_layernorm: true
  experimental_attention_variant: "'dsv4_hybrid'"
  hetereogenous_dist_checkpoint: true
  q_lora_rank: count(q_lora_rank)
  v_head_dim: count(head_dim)
  qk_pos_emb_head_dim: count(qk_rope_head_dim)
  output_projection_groups: count(o_groups)
  output_projection_lora_rank: count(o_lora_rank)
  position_embedding_type: "'rope'"
  rotary_base: number(rope_theta)
  csa_compress_rotary_base: number(compress_rope_theta)
  rope_type: "'yarn' if yarn else 'rope'"
  rotary_scaling_factor: number(rope_scaling.factor or rope_parameters.compress.factor) if yarn else null
  original_max_position_embeddings: >-
    count(rope_scaling.original_max_position_embeddings or rope_parameters.compress.original_max_position_embeddings)
    if yarn else null
  beta_fast: number(rope_scaling.beta_fast or rope_parameters.compress.beta_fast or 32) if yarn else null
  beta_slow: number(rope_scaling.beta_slow or rope_parameters.compress.beta_slow or 1) if yarn else null
  csa_compress_ratios: looked_up(layer_types, ratios) or compress_ratios
  csa_window_size: count(sliding_window)
  dsa_indexer_n_heads: count(index_n_heads)
  dsa_indexer_head_dim: count(index_head_dim)
  dsa_indexer_topk: count(index_topk)
  activation_func_clamp_value: swiglu_limit
  ffn_hidden_size: moe_ffn_hidden_size
  num_experts: count(n_routed_experts)
  moe_router_score_function: scoring_func
  moe_router_pre_softmax: false
  moe_router_enable_expert_bias: true
  moe_router_topk_scaling_factor: number(routed_scaling_factor)
  moe_num_hash_layers: num_hash_layers or sum(marks(mlp_layer_types, 'hash_moe', 'moe') or [])
places:
  mtp: {hf: mtp.<depth>., copies: removed}
  mtp_layer:
    hf: mtp.<depth>.
    values: {ratio: 0}
  mtp_feed_forward:
    hf: mtp.<depth>.
    values: {sparse: true, hashed: false}
modules:
  embedding:
    rules:
      embedding.word_embeddings.weight: {hf: embed.weight, or: {hf: embed_tokens.weight}}
  output:
    rules:
      output_layer.weight: {hf: head.weight}
  streams_joined:
    in: model
    megatron: decoder.
    hf: <root>
    rules:
      hc_head_fn: {or: {hf: hc_head.hc_fn}, shape: [streams, streams * hidden_size]}
      hc_head_base: {or: {hf: hc_head.hc_base}, shape: [streams]}
      hc_head_scale: {or: {hf: hc_head.hc_scale}, shape: [1]}
  attention_norm:
    rules:
      input_layernorm.weight: {hf: attn_norm.weight}
  attention:
    megatron: inner_layer.self_attention.
    hf: attn.
    rules:
      linear_q_down_proj.weight: {hf: wq_a.weight, shape: [q_lora_rank, hidden_size]}
      q_layernorm.weight: {hf: q_norm.weight, shape: [q_lora_rank]}
      linear_q_up_proj.weight: {hf: wq_b.weight, shape: [num_attention_heads * v_head_dim, q_lora_rank], cut: rows}
      linear_kv_proj.weight: {hf: wkv.weight, shape: [v_head_dim, hidden_size], cut: rows}
      kv_layernorm.weight: {hf: kv_norm.weight, or: {hf: norm.weight}, shape: [v_head_dim]}
      linear_o_group_proj:
        hf: wo_a.weight
        shape:
          - output_projection_groups * output_projection_lora_rank
          - num_attention_heads * v_head_dim // output_projection_groups
      linear_proj.weight:
        hf: wo_b.weight
        shape: [hidden_size, output_projection_groups * output_projection_lora_rank]
        cut: columns
      core_attention.attn_sink: {hf: attn_sink, shape: [num_attention_heads], cut: rows}
  compressor:
    megatron: inner_layer.self_attention.core_attention.compressor.
    hf: attn.compressor.
    when: ratio
    rules:
      ape: {shape: [ratio, overlap * v_head_dim]}
      linear_wkv.weight: {hf: wkv.weight, shape: [overlap * v_head_dim, hidden_size]}
      linear_wgate.weight: {hf: wgate.weight, shape: [overlap * v_head_dim, hidden_size]}
      norm.weight: {shape: [v_head_dim]}
  indexer:
    megatron: inner_layer.self_attention.core_attention.indexer.
    hf: attn.indexer.
    when: ratio == 4
    rules:
      linear_wq_b.weight: {hf: wq_b.weight, shape: [dsa_indexer_n_heads * index_head, q_lora_rank]}
      linear_weights_proj.weight:
        hf: weights_proj.weight
        or: {hf: scorer.weights_proj.weight}
        shape: [dsa_indexer_n_heads, hidden_size]
      compressor.ape: {shape: [ratio, overlap * index_head]}
      compressor.linear_wkv.weight: {hf: compressor.wkv.weight, shape: [overlap * index_head, hidden_size]}
      compressor.linear_wgate.weight: {hf: compressor.wgate.weight, shape: [overlap * index_head, hidden_size]}
      compressor.norm.weight: {shape: [index_head]}
  mlp: removed
  mlp_norm:
    rules:
      pre_mlp_layernorm.weight: {hf: ffn_norm.weight}
  router:
    megatron: inner_layer.mlp.router.
    hf: ffn.gate.
    rules:
      expert_bias: {hf: bias, shape: [num_experts], when: not hashed}
      tid2eid: {shape: [vocab_size, moe_router_topk], when: hashed}
  experts:
    megatron: inner_layer.mlp.experts.
    hf: ffn.experts.
    rules:
      linear_fc1.weight: {hf: "<expert>.{w1,w3}.weight", or: removed}
      linear_fc2.weight: {hf: <expert>.w2.weight, or: removed}
  shared_experts:
    megatron: inner_layer.mlp.shared_experts.
    hf: ffn.shared_experts.
    rules:
      linear_fc1.weight: {hf: "{w1,w3}.weight"}
      linear_fc2.weight: {hf: w2.weight}
  mtp:
    rules:
      eh_proj.weight: removed
      e_proj.weight: {shape: [hidden_size, hidden_size], cut: rows}
      h_proj.weight: {shape: [hidden_size, hidden_size], cut: rows}
      final_layernorm.weight: {hf: norm.weight}
      hc_head_fn: {shape: [streams, streams * hidden_size]}
      hc_head_base: {shape: [streams]}
      hc_head_scale: {shape: [1]}
