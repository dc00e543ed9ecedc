name: Qwen2.5-Omni
model_type: qwen2_5_omni
extends: [qwen2, parts/thinker]
