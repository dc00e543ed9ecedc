# Each iteration of any trainer's run as a Hugging Face folder, and its newest for Megatron at two degrees.
# Set the paths, which are relative to this file. Then `ckptjobs run` or `ckptjobs submit` it.
version: 1
slurm: {cpus: 8, mem: 8G, time: 1:00:00, max_parallel: 4}
defaults:
  job: convert
  input: runs/dense
runs:
  evals:
    iterations: all
    output: hf/dense/{iteration:07d}
    options: {origin_hf_dir: base/dense, dtype: bfloat16}
  megatron:
    target_tp: [4, 2]
    output: megatron/dense/{iteration}-tp{target_tp}
    options: {origin_hf_dir: base/dense, to: megatron}
