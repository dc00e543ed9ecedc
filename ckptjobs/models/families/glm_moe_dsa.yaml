name: GLM-MoE-DSA
model_type: glm_moe_dsa
architecture: GlmMoeDsaForCausalLM
extends: deepseek_v32
defaults:
  q_lora_rank: 2048
  rms_norm_eps: 1e-5
  n_group: 1
  topk_group: 1
