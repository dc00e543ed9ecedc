# Read a DCP checkpoint on rank 0 alone, shard it over 16 ranks, and save it at that world size.
# Set the paths, which are relative to this file. Then `ckptjobs run` or `ckptjobs submit` it.
version: 1
slurm: {partition: gpu, nodes: 2, tasks_per_node: 8, gpus: 8, cpus: 4, mem: 128G, time: 1:00:00}
runs:
  policy:
    job: broadcast-load
    input: runs/policy
    iterations: latest
    output: dcp/{run}/{iteration:07d}-16-ranks
    options: {origin_hf_dir: base/policy}
