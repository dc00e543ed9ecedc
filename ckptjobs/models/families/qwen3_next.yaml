name: Qwen3-Next
model_type: qwen3_next
architecture: Qwen3NextForCausalLM
extends: [parts/qwen_hybrid, parts/qwen_experts, parts/qwen_shared_expert]
defaults:
  norm_topk_prob: true
  num_experts_per_tok: 10
settings:
  spec: ["'slime_plugins.models.qwen3_next'", "'get_qwen3_next_spec'"]
modules:
  copied_linear_attention:
    rules:
      in_proj_qkvz.weight: {shape: [2 * key_rows + 2 * value_rows, hidden_size]}
      in_proj_ba.weight: {shape: [2 * value_heads, hidden_size]}
  delta_net:
    rules:
      "in_proj.weight.{query,key,value,z,beta,alpha}":
        hf: {in_proj_qkvz.weight: [q, k, v, z], in_proj_ba.weight: [b, a]}
        hf_groups: key_heads
  mtp:
    rules:
      eh_proj.weight: {when: own_delta_net}
  slime_mtp:  # slime swaps the halves
    in: mtp
    when: not own_delta_net
    rules:
      eh_proj.weight:
        hf: {fc.weight: [hidden, embedding]}
        shape: [hidden_size, {embedding: hidden_size, hidden: hidden_size}]
        cut: rows
