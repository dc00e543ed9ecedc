version: 1
state_dir: state
slurm: {partition: cpu, account: evals, gpus: 0, cpus: 2, mem: 8G, time: 4:00:00, max_parallel: 4, retries: 0, extra: {qos: low}}
container: null
defaults:
  output: out/{run}/{iteration:07d}
  iterations: latest
runs:
  fsdp:
    job: fsdp-to-hf
    input: runs/fsdp
    iterations: {every: 100, from: 100}
    options: {origin_hf_dir: base, dtype: float32, max-shard-size: 4kB, prefix: model., workers: 2}
    keep: {last: 1, every: 200}
    after: [touch, "evaluated-{run}-{iteration}"]
    verify: {values: true, load: false}
  filled:
    job: fsdp-to-hf
    input: runs/fsdp/step_{iteration}
    iterations: [200]
    options: {origin_hf_dir: base, dtype: origin, fill_from_origin: ["lm_head.*"], drop: ["*.inv_freq"], trust_remote_code: false}
  megatron:
    job: megatron-to-hf
    input: runs/megatron
    options: {hf_checkpoint: base, vocab_size: 20, check_same: true, megatron_flags: --num-layers 2, max_shard_size: 5GB}
    slurm: {tasks: 2}
  to-megatron:
    job: hf-to-megatron
    input: base
    target_tp: [1, 2]
    output: out/{run}/tp{target_tp}
    options: {format: legacy, target_pp: 2, target_ep: 1, transformer_impl: local}
  to-dcp:
    job: hf-to-dcp
    input: base
    options: {prefix: model.}
    verify: true
  reshard:
    job: megatron-reshard
    input: runs/megatron
    options: {format: torch_dist, drop_optimizer: true}
  sat:
    job: sat-reshard
    input: runs/sat
    iterations: all
    options: {num_heads: 4, quantization_bit_width: 8}
  falcon:
    job: permute-qkv
    input: runs/falcon
    options: {revert: true, drop_optimizer: true}
  broadcast:
    job: broadcast-load
    input: runs/fsdp
    options: {origin_hf_dir: base, nproc: 1, prefix: model.}
    slurm: {nodes: 1, tasks_per_node: 1}
  cut-short:
    job: fsdp-to-hf
    input: runs/cut-short
    options: {origin_hf_dir: base}
  cut-short-megatron:
    job: megatron-to-hf
    input: runs/cut-short-megatron
    options: {hf_checkpoint: base}
  gone:
    job: fsdp-to-hf
    input: runs/fsdp
    iterations: [50]
    options: {origin_hf_dir: base}
  trainer:
    job: convert
    input: runs/trainer
    iterations: all
    options: {to: hf, dtype: float16, allow_origin_mismatch: false}
    link: serve/{run}
    on_failure: [touch, "alert-{run}-{state}"]
    max_age: 2d
    finished: true
  deepspeed:
    job: deepspeed-to-hf
    input: runs/deepspeed
    options: {origin_hf_dir: base}
  migrate:
    job: migrate
    input: runs/adam
    options: {origin_hf_dir: base, to: dcp}
  "found-*":
    job: convert
    input: teams/{run}
    options: {origin_hf_dir: base}
