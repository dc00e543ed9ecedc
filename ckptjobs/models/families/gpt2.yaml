# Megatron's classic GPT: learned positions, LayerNorm, GELU and biases everywhere. Hugging Face transposes its layers.
name: GPT-2
model_type: gpt2
architecture: GPT2LMHeadModel
rank: 2
extends: [parts/attention, parts/plain_mlp]
defaults:
  rms_norm_eps: removed
  max_position_embeddings: removed
  layer_norm_epsilon: 1e-5
  tie_word_embeddings: true
values:
  layers: count(n_layer, 10000)
  root: "'' if in_hf('wte.') and not in_hf('transformer.wte.') else 'transformer.'"
  gelu: activation_function or 'gelu_new'
settings:
  hidden_size: count(n_embd)
  ffn_hidden_size: count(n_inner or 4 * hidden_size)
  num_attention_heads: count(n_head, 4096)
  num_query_groups: num_attention_heads
  kv_channels: hidden_size // num_attention_heads
  normalization: "'LayerNorm'"
  norm_epsilon: number(layer_norm_epsilon)
  add_bias_linear: true
  add_qkv_bias: true
  position_embedding_type: "'learned_absolute'"
  max_position_embeddings: count(n_positions)
  bias_gelu_fusion: gelu != 'gelu'  # the fused kernel is the tanh approximation
limits:
  activation_function is <gelu>, but Megatron's GPT has GELU: gelu not in ['gelu', 'gelu_new', 'gelu_fast', 'gelu_pytorch_tanh']
beyond_flags:
  scale of attention: scale_attn_weights == false or scale_attn_by_inverse_layer_idx
unlisted: add_cross_attention
places:
  layer: {hf: <root>h.<layer>.}
  feed_forward: {hf: <root>h.<layer>.}
modules:
  embedding:
    rules:
      embedding.word_embeddings.weight: {hf: wte.weight}
      embedding.position_embeddings.weight: {hf: wpe.weight, shape: [max_position_embeddings, hidden_size]}
  final_norm: {hf: <root>ln_f.}
  attention_norm:
    rules:
      input_layernorm.weight: {hf: ln_1.weight}
  attention:
    hf: attn.
    rules:
      linear_qkv.weight: {hf: c_attn.weight, transposed: true}
      linear_proj.weight: {hf: c_proj.weight, transposed: true}
  mlp_norm:
    rules:
      pre_mlp_layernorm.weight: {hf: ln_2.weight}
  mlp:
    rules:
      linear_fc1.weight: {hf: c_fc.weight, transposed: true}
      linear_fc2.weight: {hf: c_proj.weight, transposed: true}
