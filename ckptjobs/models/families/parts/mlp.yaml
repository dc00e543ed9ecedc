# A dense MLP with a gate. Megatron has the gate's rows, then the up projection's.
extends: parts/decoder
values:
  width: ffn_hidden_size
settings:
  ffn_hidden_size: count(intermediate_size)
modules:
  mlp:
    in: feed_forward
    megatron: mlp.
    hf: mlp.
    when: not sparse
    rules:
      linear_fc1.weight:
        hf: "{gate,up}_proj.weight"
        shape: [{gate: width, up: width}, hidden_size]
        cut: gated_rows
        bias: add_bias_linear
      linear_fc2.weight: {hf: down_proj.weight, shape: [hidden_size, width], cut: columns, bias: add_bias_linear}
