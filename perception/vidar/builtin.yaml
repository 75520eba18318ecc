# The small ViDAR's second stage, which learns what moves from the boxes' velocities.
extends: builtin-pretrain.yaml
encoder_from: null
start_from: runs/vidar-pretrain/final
config:
  movers: true
  trained_steps: 6
  most_rays: 900
  moving_rays: 250
steps: 1600
decay_share: 0.5
