# A dense MLP without a gate.
extends: parts/mlp
settings:
  swiglu: false
modules:
  mlp:
    rules:
      linear_fc1.weight: {hf: up_proj.weight, shape: [width, hidden_size]}
