name: Qwen3.5
model_type: qwen3_5_text
architecture: Qwen3_5ForCausalLM
extends: parts/qwen_hybrid
settings:
  spec: ["'slime_plugins.models.qwen3_5'", "'get_qwen3_5_spec'"]
modules:
  copied_linear_attention:
    rules:
      in_proj_qkv.weight: {shape: [2 * key_rows + value_rows, hidden_size]}
      in_proj_z.weight: {shape: [value_rows, hidden_size]}
      in_proj_b.weight: {shape: [value_heads, hidden_size]}
      in_proj_a.weight: {shape: [value_heads, hidden_size]}
