# An imported Megatron-LLM checkpoint, with its query and key rows in the trainer's rotary order.
# Set the paths, which are relative to this file. Then `ckptjobs run` or `ckptjobs submit` it.
version: 1
slurm: {cpus: 8, mem: 8G, time: 1:00:00, max_parallel: 4}
runs:
  falcon:
    job: permute-qkv
    input: runs/falcon
    iterations: [release]
    output: permuted/{run}/{iteration}
