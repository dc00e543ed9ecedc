name: Gemma
model_type: gemma
architecture: GemmaForCausalLM
built_by: GemmaModelProvider  # no argument says that the embeddings are scaled
extends: [parts/gemma, parts/rotary]
defaults:
  num_attention_heads: 16
  num_key_value_heads: 16
