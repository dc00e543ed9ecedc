name: GLM-4.5V
model_type: glm4v_moe
extends: [glm4_moe, parts/bridge]
defaults:
  attention_bias: true
values:
  root: "'model.language_model.'"
wrapper: language_model.
towers:
  visual.: {hf: model.visual.}
