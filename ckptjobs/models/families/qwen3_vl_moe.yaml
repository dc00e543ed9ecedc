name: Qwen3-VL-MoE
model_type: qwen3_vl_moe
extends: [qwen3_moe, qwen3_vl]
defaults:
  num_experts_per_tok: 4
values:
  own_tower: in_megatron('vision_model.decoder.') or in_hf('model.visual.') and not in_megatron('.blocks.')
settings:
  moe_router_pre_softmax: false
modules:
  experts:  # the published weights have each expert's outputs last
    rules:
      linear_fc1.weight:
        hf: gate_up_proj
        or: [{hf: gate_up_proj, transposed: true}, {hf: "<expert>.{gate,up}_proj.weight"}]
      linear_fc2.weight: {hf: down_proj, or: [{hf: down_proj, transposed: true}, {hf: <expert>.down_proj.weight}]}
