# Each save of a DeepSpeed run, or of a Trainer's run under DeepSpeed, as a bfloat16 Hugging Face folder.
# Set the paths, which are relative to this file. Then `ckptjobs run` or `ckptjobs submit` it.
version: 1
slurm: {cpus: 8, mem: 8G, time: 1:00:00, max_parallel: 4}
runs:
  sft:
    job: deepspeed-to-hf
    input: runs/sft
    iterations: all
    output: hf/{run}/{iteration:07d}
    options: {origin_hf_dir: base/sft, dtype: bfloat16}
