# Every 2000th iteration of a Megatron run, as a Hugging Face folder.
# Set the paths, which are relative to this file. Then `ckptjobs run` or `ckptjobs submit` it.
version: 1
slurm: {cpus: 8, mem: 8G, time: 1:00:00, max_parallel: 4}
runs:
  dense:
    job: megatron-to-hf
    input: runs/dense
    iterations: {every: 2000}
    output: hf/{run}/{iteration:07d}
    options: {origin_hf_dir: base/dense}
