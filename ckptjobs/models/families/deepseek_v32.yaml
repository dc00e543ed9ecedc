# DeepSeek-V3 with an indexer, which chooses the tokens to attend to.
name: DeepSeek-V3.2
model_type: deepseek_v32
architecture: DeepseekV32ForCausalLM
rank: 4
extends: deepseek_v3
values:
  indexed: not indexer_types or indexer_types[layer] != 'shared'
  index_rotary: qk_pos_emb_head_dim
  index_plain: index_head_dim - index_rotary
settings:
  moe_layer_freq: marks(mlp_layer_types, 'sparse', 'dense') or from_layer(first_k_dense_replace)
  spec: ["'slime_plugins.models.glm5.glm5'", "'get_glm5_spec'"]
places:
  mtp_layer:
    values: {indexed: true}
modules:
  slime_indexer:  # in each head, slime has the rotary rows last and Hugging Face has them first
    megatron: self_attention.
    hf: self_attn.indexer.
    when: indexed
    rules:
      wq_b.weight:
        hf: {wq_b.weight: [rotary, plain]}
        hf_groups: index_n_heads
        shape: [{plain: index_n_heads * index_plain, rotary: index_n_heads * index_rotary}, q_lora_rank]
        groups: index_n_heads
      wk.weight: {hf: {wk.weight: [rotary, plain]}, shape: [{plain: index_plain, rotary: index_rotary}, hidden_size]}
      k_norm.weight:
        hf: {k_norm.weight: [rotary, plain]}
        shape: [{plain: index_plain, rotary: index_rotary}]
        bias: true
      weights_proj.weight: {shape: [index_n_heads, hidden_size]}
