# The built-in model's second stage, for headings and velocities. Mirrored images and BEVs make both slow to learn.
extends: builtin.yaml
start_from: builtin
config:
  box_weight: 0.5
  velocity_weight: 1.0
  augmentation: {image_scale: [0.96, 1.08], image_rotation_deg: 0.5, image_flip: false, bev_rotation_deg: 15, bev_flip: false}
steps: 2000
learning_rate: 2.5e-3
seed: 1
