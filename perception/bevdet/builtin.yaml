# A small BEVDet4D, on rendered images only. Make its data first:
#   magicbev simulate --out runs/sim-1 --clips 200 --frames 3 --seed 1
#   magicbev simulate --out runs/sim-2 --clips 200 --frames 3 --seed 2
# Add config.history=0 for the single-frame model.
task: head
head: bevdet
data: [runs/sim-1, runs/sim-2]
config:
  input_size: [224, 400]
  backbone: small
  small_widths: [24, 48, 96]
  horizon_input: true
  neck: fpn_lss
  neck_width: 64
  norm: instance
  slim: true
  heights: [-0.8, 3.2]
  bev_width: 32
  compress_bev: true
  history: 1
  frame_blocks: 1
  encoder_widths: [64, 96, 128]
  encoder_blocks: [1, 2, 2]
  decoder_widths: [64, 32]
  head_width: 32
  segmentation: true
  min_score: 0.05
  velocity_weight: 0.3
  depth_weight: 0.5
  segmentation_weight: 2.0
  augmentation: {image_scale: [0.96, 1.08], image_rotation_deg: 0.5, bev_rotation_deg: 15}
steps: 3000
optimizer: muon
learning_rate: 3.0e-3
max_gradient_norm: 5.0
warmup_steps: 30
decay_share: 0.7
save_every: 250
log_every: 100
