name: Qwen3-VL
model_type: qwen3_vl
extends: [qwen3, parts/qwen3_vision]
defaults:
  rope_parameters.rope_theta: 500000
beyond_flags:
  vision tower and multimodal positions: true
towers:
  vision_model.: {hf: model.visual., when: not own_tower}
  model.visual.: {when: not own_tower}
