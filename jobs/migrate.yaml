# A run's newest save, with its optimizer, ready to resume in Megatron at either of two degrees, and in FSDP.
# Set the paths, which are relative to this file. Then `ckptjobs run` or `ckptjobs submit` it.
version: 1
slurm: {cpus: 8, mem: 8G, time: 2:00:00}
defaults:
  job: migrate
  input: runs/dense
runs:
  wider:
    target_tp: [4, 2]
    output: moved/dense/{iteration}-tp{target_tp}
    options: {origin_hf_dir: base/dense, to: megatron}
  fsdp:
    output: moved/dense/{iteration}-fsdp
    options: {origin_hf_dir: base/dense, to: dcp}
