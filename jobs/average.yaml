# For each iteration of a run, the mean of the five saves that end there, as a Hugging Face folder.
# Set the paths, which are relative to this file. Then `ckptjobs run` or `ckptjobs submit` it.
version: 1
slurm: {cpus: 8, mem: 8G, time: 1:00:00, max_parallel: 4}
runs:
  mean:
    job: average
    input: runs/dense
    iterations: all
    output: hf/mean/{iteration:07d}
    options: {last: 5, origin_hf_dir: base/dense, dtype: bfloat16}
