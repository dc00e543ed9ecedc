name: Qwen4-Exp
model_type: qwen4_exp
extends: [qwen4_exp_text, parts/qwen3_vision]
values:
  own_tower: in_hf('model.visual.') or in_megatron('vision_model.')
