# Mamba-2. torch_dist saves each part of `in_proj` and of the convolution under its own name.
values:
  has_mamba: true
  mamba_heads: mamba_num_heads or 2 * hidden_size // mamba_head_dim
  mamba_rows: mamba_heads * mamba_head_dim
  state_rows: mamba_num_groups * mamba_state_dim
  kernel: conv_kernel or 4
  conv_has_bias: true
modules:
  mamba:
    megatron: mixer.
    hf: mixer.
    when: has_mamba
    rules:
      "in_proj.weight.{z,x,B,C,dt}":
        fused: in_proj.weight
        hf: in_proj.weight
        shape: [{z: mamba_rows, x: mamba_rows, B: state_rows, C: state_rows, dt: mamba_heads}, hidden_size]
        cut: rows
      "conv1d.weight.{x,B,C}":
        fused: conv1d.weight
        hf: conv1d.weight
        shape: [{x: mamba_rows, B: state_rows, C: state_rows}, 1, kernel]
        cut: rows
        bias: conv_has_bias
      A_log: {shape: [mamba_heads], cut: rows}
      D: {shape: [mamba_heads], cut: rows}
      dt_bias: {shape: [mamba_heads], cut: rows}
      norm.weight: {shape: [mamba_rows], cut: rows}
      out_proj.weight: {shape: [hidden_size, mamba_rows], cut: columns}
  final_norm: {megatron: decoder.final_norm.}
