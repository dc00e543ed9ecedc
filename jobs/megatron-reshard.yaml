# The weights of a Megatron run's newest iteration, at other parallel degrees.
# Set the paths, which are relative to this file. Then `ckptjobs run` or `ckptjobs submit` it.
version: 1
slurm: {cpus: 8, mem: 8G, time: 1:00:00, max_parallel: 4}
runs:
  dense:
    job: megatron-reshard
    input: runs/dense
    iterations: latest
    target_tp: [2, 8]
    output: megatron/{run}/{iteration}-tp{target_tp}
    options: {format: legacy, target_pp: 1, drop_optimizer: true}
