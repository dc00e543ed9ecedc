# Qwen3.5's vision tower.
extends: parts/qwen3_vision
settings:
  spec: >-
    ['slime_plugins.models.qwen3_5_vl', 'get_qwen3_5_vl_model_provider'] if in_hf('model.visual.')
    else ['slime_plugins.models.qwen3_5', 'get_qwen3_5_spec']
towers:
  model.visual.: {when: not own_tower}
