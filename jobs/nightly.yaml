# Three runs, converted every night by the line in slurm/crontab. docs/manifest.md describes every key.
version: 1
state_dir: state                  # the ledger and logs; paths are relative to this file
slurm:
  partition: gpu
  gpus: 1
  account: evals
  cpus: 8
  mem: 8G
  time: 1:00:00
  max_parallel: 4                 # spare the file system
  retries: 2                      # machine failures only, never refusals
  extra: {qos: low}               # any other sbatch option
container: {runtime: apptainer, image: ckptjobs.sif}    # mounts follow from the paths
defaults:                         # a run's own key replaces the default
  output: hf/{run}/{iteration:07d}
  keep: {last: 5, every: 20000}
  after: [sbatch, eval.sbatch, "{output}", "{results}"]
  on_failure: [./alert.sh, "{run}", "{iteration}", "{reason}"]
  max_age: 2d                     # `status` fails if no new output comes
runs:
  dense:
    job: convert
    input: runs/dense
    iterations: {every: 2000, from: 10000}
    options: {origin_hf_dir: base/dense}
    slurm: {time: 4:00:00, tasks: 8}            # merged with the above; one conversion over 8 array tasks
    verify: {values: true}
    link: serve/{run}                           # always leads to the newest output
  vlm:
    job: convert
    input: runs/vlm/global_step_{iteration}/actor
    iterations: all
    options: {origin_hf_dir: base/vlm, dtype: bfloat16}
  glm:
    job: sat-reshard
    input: runs/glm
    target_tp: [4, 2]
    output: sat/{run}/{iteration}-tp{target_tp}
    keep: null
    after: null
