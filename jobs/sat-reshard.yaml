# A SAT checkpoint, at two other tensor-parallel degrees.
# Set the paths, which are relative to this file. Then `ckptjobs run` or `ckptjobs submit` it.
version: 1
slurm: {cpus: 8, mem: 8G, time: 1:00:00, max_parallel: 4}
runs:
  glm:
    job: sat-reshard
    input: runs/glm
    iterations: latest
    target_tp: [4, 2]
    output: sat/{run}/{iteration}-tp{target_tp}
