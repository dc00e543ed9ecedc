# A Hugging Face model, as Megatron checkpoints to start training from at two degrees.
# Set the paths, which are relative to this file. Then `ckptjobs run` or `ckptjobs submit` it.
version: 1
slurm: {cpus: 8, mem: 8G, time: 1:00:00, max_parallel: 4}
runs:
  dense:
    job: hf-to-megatron
    input: base/dense
    target_tp: [2, 4]
    output: megatron/{run}-tp{target_tp}
    options: {format: legacy, target_pp: 2}
