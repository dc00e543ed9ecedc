# `make demo`: every iteration of the tiny run that demo.py trains.
version: 1
state_dir: ../demo-run/state
runs:
  tiny:
    job: convert
    input: ../demo-run/checkpoints
    iterations: all
    output: ../demo-run/hf/{iteration}
    options: {origin_hf_dir: ../demo-run/origin}
