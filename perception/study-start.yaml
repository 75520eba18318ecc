# A very small BEVDet, on the real data alone. Every run of study.yaml goes on from it.
task: head
head: bevdet
data: runs/scarce
config:
  input_size: [112, 200]
  backbone: small
  small_widths: [24, 48, 96]
  horizon_input: true
  neck: fpn_lss
  neck_width: 64
  slim: true
  depths: [1, 46, 1]
  reach: 40
  cell: 1.0
  heights: [-0.8, 3.2]
  bev_width: 32
  compress_bev: true
  encoder_widths: [48, 64, 96]
  encoder_blocks: [1, 1, 1]
  decoder_widths: [48, 32]
  head_width: 24
  min_score: 0.08
  velocity_weight: 0
  depth_weight: 0.5
  augmentation: {image_scale: [0.96, 1.08], image_rotation_deg: 0.5, bev_rotation_deg: 15}
steps: 3000
batch_size: 2
optimizer: muon
learning_rate: 3.0e-3
weight_decay: 0.05
max_gradient_norm: 5.0
warmup_steps: 30
decay_share: 0.6
