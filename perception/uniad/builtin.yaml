# A small UniAD's first stage, tracking and the map, on rendered images. README.md beside this file has the rest.
task: head
head: uniad
data: runs/sim
encoder_from: bevdet
frozen: encoder.backbone.*
config:
  forecasting: false
  cells: 80
  width: 48
  heads: 3
  layers: 1
  image_points: 4
  pillar: [-1.84, -1.3, -0.7, 0.2]
  history: 1
  dropout: 0
  augment: false
  proposals: true
  track_queries: 80
  track_layers: 2
  least_overlaps: [0.01, 0.01]
  map_queries: 24
  map_layers: 1
  mask_layers: [1, 1]
  motion_layers: 1
  smooth_targets: false
  velocity_prior: true
  occupancy_cells: 64
  occupancy_expansion: 1
  plan_layers: 1
steps: 1500
optimizer: muon
learning_rate: 3.0e-3
weight_decay: 0.02
max_gradient_norm: 10
warmup_steps: 30
decay_share: 0.5
save_every: 250
