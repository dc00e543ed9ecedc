name: Qwen2.5-VL
model_type: qwen2_5_vl
extends: [qwen2, parts/bridge]
defaults:
  rms_norm_eps: 1e-5
  rope_parameters.rope_theta: 1e6
values:
  nested: in_hf('model.language_model.')
  root: "'model.language_model.' if nested else 'model.'"
wrapper: language_model.
towers:
  visual.: {hf: "<'model.' if nested else ''>visual."}
