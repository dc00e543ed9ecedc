# The names that megatron_llm/model.py gives, once the ranks are joined.
trainer: Megatron-LLM
mark: embedding.word_embeddings.weight
layers: encoder.layers
outside:
  embedding.word_embeddings: model.embed_tokens
  encoder.final_layernorm: model.norm
  lm_head: lm_head.weight
layer:
  input_layernorm: input_layernorm
  post_attention_layernorm: post_attention_layernorm
  self_attention.query_key_value: {by_key_head: [self_attn.q_proj, self_attn.k_proj, self_attn.v_proj]}
  self_attention.dense: self_attn.o_proj
  # NVIDIA's Megatron has the gate first.
  mlp.dense_h_to_4h: {end_to_end: [mlp.up_proj, mlp.gate_proj]}
  mlp.dense_4h_to_h: mlp.down_proj
model_types:
  llama: {pairs_rotary_rows: true}
  mistral: {pairs_rotary_rows: true}
