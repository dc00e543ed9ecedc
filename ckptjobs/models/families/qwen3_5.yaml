name: Qwen3.5
model_type: qwen3_5
extends: [qwen3_5_text, parts/qwen3_5_vision]
