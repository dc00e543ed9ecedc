trainer: torchtune
mark: sa_norm.scale
layers: layers
outside:
  tok_embeddings: model.embed_tokens
  norm: model.norm
  output: lm_head
layer:
  attn.q_proj: self_attn.q_proj
  attn.k_proj: self_attn.k_proj
  attn.v_proj: self_attn.v_proj
  attn.output_proj: self_attn.o_proj
  mlp.w1: mlp.gate_proj
  mlp.w3: mlp.up_proj
  mlp.w2: mlp.down_proj
  sa_norm: input_layernorm
  mlp_norm: post_attention_layernorm
model_types:
  llama: {pairs_rotary_rows: true}
  mistral: {pairs_rotary_rows: true}
  qwen2: {}
