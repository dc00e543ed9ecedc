trainer: torchtitan
mark: tok_embeddings.weight
layers: layers
outside:
  tok_embeddings: model.embed_tokens
  norm: model.norm
  lm_head: lm_head
  output: lm_head
layer:
  attention_norm: input_layernorm
  ffn_norm: post_attention_layernorm
  attention.qkv_linear.wqkv: {by_key_head: [self_attn.q_proj, self_attn.k_proj, self_attn.v_proj]}
  attention.wo: self_attn.o_proj
  attention.q_norm: self_attn.q_norm
  attention.k_norm: self_attn.k_norm
  feed_forward.w13: {stacked: [mlp.gate_proj, mlp.up_proj]}
  feed_forward.w2: mlp.down_proj
  feed_forward.router.gate: mlp.gate
  feed_forward.routed_experts.w13: {stacked: [mlp.experts.<expert>.gate_proj, mlp.experts.<expert>.up_proj]}
  feed_forward.routed_experts.w2: mlp.experts.<expert>.down_proj
  feed_forward.shared_experts.w13: {stacked: [mlp.shared_experts.gate_proj, mlp.shared_experts.up_proj]}
  feed_forward.shared_experts.w2: mlp.shared_experts.down_proj
  # Before 0.4, nothing is fused.
  attention.wq: self_attn.q_proj
  attention.wk: self_attn.k_proj
  attention.wv: self_attn.v_proj
  attention.qkv_linear.wq: self_attn.q_proj
  attention.qkv_linear.wk: self_attn.k_proj
  attention.qkv_linear.wv: self_attn.v_proj
  feed_forward.w1: mlp.gate_proj
  feed_forward.w3: mlp.up_proj
model_types:
  llama: {pairs_rotary_rows: true}
  mistral: {pairs_rotary_rows: true}
  qwen3: {}
  qwen3_moe:
    must_be_zero: [feed_forward.expert_bias_E]
  deepseek_v3:
    # It rotates neighbouring rows, and so does transformers under this setting.
    settings: {rope_interleave: true}
    mtp_layers: mtp_layers
    mtp_copies: {embed_tokens.weight: model.embed_tokens.weight, shared_head.head.weight: lm_head.weight}
    layer:
      attention.wq_a: self_attn.q_a_proj
      attention.q_norm: self_attn.q_a_layernorm
      attention.wq_b: self_attn.q_b_proj
      attention.wkv_a: self_attn.kv_a_proj_with_mqa
      attention.kv_norm: self_attn.kv_a_layernorm
      attention.inner_attention.wkv_b: self_attn.kv_b_proj
      feed_forward.expert_bias_E: mlp.gate.e_score_correction_bias
      enorm: enorm
      hnorm: hnorm
      eh_proj: eh_proj
      mtp_norm: shared_head.norm
  gpt_oss:
    must_be_zero: [feed_forward.expert_bias_E]
    layer:
      attention.sinks: self_attn.sinks
      feed_forward.router.gate: mlp.router
      feed_forward.routed_experts.w13.weight: {interleaved: [mlp.experts.gate_up_proj]}
      feed_forward.routed_experts.w13.bias: {interleaved: [mlp.experts.gate_up_proj_bias]}
      feed_forward.routed_experts.w2.weight: {transposed: [mlp.experts.down_proj]}
      feed_forward.routed_experts.w2.bias: mlp.experts.down_proj_bias
