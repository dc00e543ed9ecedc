trainer: OLMo-core
mark: attention.w_q.weight
layers: blocks
outside:
  embeddings: model.embed_tokens
  lm_head.norm: model.norm
  lm_head.w_out: lm_head
layer:
  attention.w_q: self_attn.q_proj
  attention.w_k: self_attn.k_proj
  attention.w_v: self_attn.v_proj
  attention.w_out: self_attn.o_proj
  attention.q_norm: self_attn.q_norm
  attention.k_norm: self_attn.k_norm
  feed_forward.w1: mlp.gate_proj
  feed_forward.w3: mlp.up_proj
  feed_forward.w2: mlp.down_proj
model_types:
  llama: &norms_before
    layer: {attention_norm: input_layernorm, feed_forward_norm: post_attention_layernorm}
  qwen3: *norms_before
  olmo2: &norms_after
    layer: {attention_norm: post_attention_layernorm, feed_forward_norm: post_feedforward_layernorm}
  olmo3: *norms_after
