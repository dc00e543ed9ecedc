# Attention with relative positions and short convolutions, and learned queries that mix the residual streams.
# Hugging Face has each expert's gate and up rows in turn.
name: Inkling 2
model_type: inkling2
extends: [parts/swiglu, parts/sigmoid_router, parts/always_paired]
defaults:
  use_gate_bias: true
values:
  root: "'model.llm.'"
  head_root: root
  sparse: true
  heads: num_attention_heads
  head: kv_channels
  kv_rows: num_query_groups * head
  local: layer in local_layer_ids if local_layer_ids else layer_types[layer] == 'hybrid_sliding'
  kernel: conv_kernel_size or sconv_kernel_size
settings:
  num_attention_heads: count(num_attention_heads, 4096)
  group_query_attention: true
  num_query_groups: count(num_key_value_heads)
  kv_channels: count(head_dim)
  position_embedding_type: "'none'"
  ffn_hidden_size: moe_ffn_hidden_size
  moe_ffn_hidden_size: count(moe_intermediate_size or intermediate_size)
  expert_tensor_parallel_size: 1
  moe_router_topk_scaling_factor: number(route_scale)
towers:
  vision.: {hf: model.visual.}
places:
  attention_query: {count: layers, megatron: decoder.layers.<2 * layer>., hf: <root>attn_res.attn_queries.<layer - 1>}
  mlp_query: {count: layers, megatron: decoder.layers.<2 * layer + 1>., hf: <root>attn_res.mlp_queries.<layer>}
modules:
  embedding:
    rules:
      embedding.word_embeddings.weight: {hf: embed.weight}
      embed_norm.weight: {shape: [hidden_size]}
  output:
    rules:
      output_layer.weight: {hf: unembed.weight}
  attention_query:
    in: attention_query
    when: layer > 0 and local
    rules:
      attn_res_query: {hf: "", shape: [hidden_size]}
  attention_queries:  # one each for the queries, the keys and the values
    in: attention_query
    when: layer > 0 and not local
    rules:
      attn_res_query: {hf: "", shape: [3, hidden_size]}
  mlp_query:
    in: mlp_query
    rules:
      mlp_res_query: {hf: "", shape: [hidden_size]}
  output_query:
    in: model
    megatron: decoder.layers.<2 * layers - 1>.
    hf: <root>attn_res.
    rules:
      output_res_query: {hf: output_query, shape: [hidden_size]}
  attention_norm: {when: local, rules: {input_layernorm.weight: {hf: attn_norm.weight, separate: true}}}
  attention:
    megatron: self_attention.
    rules:
      linear_q.weight: {hf: attn.wq_du.weight, shape: [heads * head, hidden_size], cut: rows}
      linear_k.weight: {hf: attn.wk_dv.weight, shape: [kv_rows, hidden_size], cut: rows}
      linear_v.weight: {hf: attn.wv_dv.weight, shape: [kv_rows, hidden_size], cut: rows}
      linear_r.weight: {hf: attn.wr_du.weight, shape: [heads * d_rel, hidden_size], cut: rows}
      linear_gate.weight: {hf: attn.gate_attn.weight, shape: [heads * head, hidden_size], cut: rows}
      linear_sink.weight: {hf: attn.attn_sink_proj.weight, shape: [heads, hidden_size], cut: rows}
      q_clip_scale: {hf: attn.q_l2_clip.scale, shape: [heads, head], cut: rows}
      r_clip_scale: {hf: attn.rel_l2_clip.scale, shape: [heads, d_rel], cut: rows}
      rel_proj: {hf: attn.rel_logits_proj.proj, shape: [d_rel, sliding_window_size if local else rel_extent]}
      linear_proj.weight: {hf: attn.wo_ud.weight, shape: [hidden_size, heads * head], cut: columns}
      out_conv_weight: {hf: attn_sconv.weight, shape: [hidden_size, 1, kernel]}
  local_attention:
    megatron: self_attention.
    hf: attn.
    when: local
    rules:
      k_conv_weight: {hf: k_sconv.weight, shape: [kv_rows, 1, kernel], cut: rows}
      v_conv_weight: {hf: v_sconv.weight, shape: [kv_rows, 1, kernel], cut: rows}
  global_attention:
    when: not local
    rules:
      input_layernorm.weight: {hf: q_input_norm.weight, shape: [hidden_size], separate: true}
      k_input_norm.weight: {shape: [hidden_size]}
      v_input_norm.weight: {shape: [hidden_size]}
      self_attention.k_conv_static: {hf: attn.k_sconv.static_w, shape: [kernel, kv_rows], cut: columns}
      self_attention.v_conv_static: {hf: attn.v_sconv.static_w, shape: [kernel, kv_rows], cut: columns}
      self_attention.k_conv_proj:
        hf: attn.k_sconv.weight_proj
        shape: [num_query_groups * kernel, hidden_size]
        cut: rows
      self_attention.v_conv_proj:
        hf: attn.v_sconv.weight_proj
        shape: [num_query_groups * kernel, hidden_size]
        cut: rows
  mlp: removed
  mlp_norm:
    rules:
      pre_mlp_layernorm.weight: {hf: mlp_norm.weight, separate: true}
      mlp_conv_weight: {hf: mlp_sconv.weight, shape: [hidden_size, 1, kernel]}
  router_bias: {when: use_gate_bias, rules: {mlp.router.expert_bias: {hf: mlp.gate.bias}}}
  experts:
    rules:
      linear_fc1.weight: {hf: w13_weight, hf_groups: expert_width, or: removed}
      linear_fc2.weight: {hf: w2_weight, or: removed}
