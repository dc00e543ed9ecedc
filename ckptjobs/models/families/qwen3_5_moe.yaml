name: Qwen3.5-MoE
model_type: qwen3_5_moe
extends: [qwen3_5_moe_text, parts/qwen3_5_vision]
