# A small ViDAR, on rendered images only. Its encoder has the sizes of the built-in UniAD's.
task: head
head: vidar
data: runs/sim
encoder_from: bevdet
frozen: encoder.backbone.*
config:
  cells: 80
  width: 48
  heads: 3
  layers: 1
  image_points: 4
  pillar: [-1.84, -1.3, -0.7, 0.2]
  latent_layer: 0
  latent_groups: 4
  latent_step: 2
  history: 1
  dropout: 0
  augment: false
  decoder_layers: 1
  ray_step: 0.5
  slots: 1
  most_rays: 2000
  dense_weight: 0
steps: 600
optimizer: muon
learning_rate: 3.0e-3
weight_decay: 0.02
max_gradient_norm: 10
warmup_steps: 30
decay_share: 0.7
save_every: 100
