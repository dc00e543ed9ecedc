name: EXAONE 4.5
model_type: exaone4_5
extends: [exaone4, parts/megatron_tower]
values:
  tower_norm_bias: false
settings:
  hetereogenous_dist_checkpoint: true
modules:
  tower_layer:
    rules:
      mlp.linear_fc1.weight: {hf: "mlp.{gate,up}_proj.weight", shape: [{gate: tower_mlp, up: tower_mlp}, tower]}
      mlp.linear_fc2.weight: {hf: mlp.down_proj.weight}
  merger:
    rules:
      patch_norm.weight: {hf: ln_q.weight}
      linear_fc1.weight: {hf: mlp.0.weight}
      linear_fc2.weight: {hf: mlp.2.weight}
