name: Sarvam MLA
model_type: sarvam_mla
architecture: DeepseekV3ForCausalLM
extends: [deepseek_v3, parts/sarvam]
defaults:
  q_lora_rank: removed
