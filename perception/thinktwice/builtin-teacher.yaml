# The small ThinkTwice's teacher, which reads no images. README.md beside this file has the rest.
task: head
head: thinktwice
data: [runs/eventful, runs/sim]
encoder_from: bevdet
frozen: encoder.camera.*
kept_frames: 8000
config:
  teacher_only: true
  bevdet: {depth_weight: 0}
  cells: 56
  cell: 0.8
  behind: 8.0
  lidar_slices: 4
  encoder_widths: [32, 48, 64]
  bev_width: 16
  width: 64
  heads: 2
  layers: 3
  look_heights: [0.3, 1.2]
  look_points: 4
  lidar_share: 0.2
  part_dropout: 0.1
  augment: false
  segmentation_weight: 0
steps: 1200
batch_size: 16
optimizer: muon
learning_rate: 3.0e-3
weight_decay: 0.05
max_gradient_norm: 10
warmup_steps: 30
decay_share: 0.6
save_every: 250
