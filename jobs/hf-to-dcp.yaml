# A Hugging Face model, as a DCP checkpoint that an FSDP trainer loads.
# Set the paths, which are relative to this file. Then `ckptjobs run` or `ckptjobs submit` it.
version: 1
slurm: {cpus: 8, mem: 8G, time: 1:00:00, max_parallel: 4}
runs:
  policy:
    job: hf-to-dcp
    input: base/policy
    output: dcp/{run}
