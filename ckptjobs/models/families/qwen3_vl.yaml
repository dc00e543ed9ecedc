name: Qwen3-VL
model_type: qwen3_vl
extends: qwen3
defaults:
  rope_parameters.rope_theta: 500000
values:
  root: "'model.language_model.'"
beyond_flags:
  vision tower and multimodal positions: true
wrapper: language_model.
towers:
  vision_model.: {hf: model.visual.}
  model.visual.: {}
