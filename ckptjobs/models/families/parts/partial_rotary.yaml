# Only a share of each head rotates.
extends: parts/rotary
settings:
  rotary_percent: number(rope_parameters.partial_rotary_factor)
