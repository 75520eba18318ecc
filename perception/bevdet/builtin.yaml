# A small BEVDet4D, on rendered images only. README.md beside this file says how to make its data.
task: head
head: bevdet
data: runs/sim
config:
  input_size: [224, 400]
  backbone: small
  small_widths: [32, 64, 128]
  horizon_input: true
  neck: fpn_lss
  neck_width: 96
  slim: true
  heights: [-0.8, 3.2]
  bev_width: 40
  compress_bev: true
  history: 1  # 0 for the single-frame model
  frame_blocks: 1
  encoder_widths: [64, 96, 128]
  encoder_blocks: [1, 2, 2]
  decoder_widths: [80, 48]
  head_width: 40
  segmentation: true
  min_score: 0.05
  velocity_weight: 0.5
  depth_weight: 0.5
  segmentation_weight: 2.0
  augmentation: {image_scale: [0.96, 1.08], image_rotation_deg: 0.5, bev_rotation_deg: 15}
class_balance: 0.3
steps: 2500
batch_size: 8
optimizer: muon
learning_rate: 3.0e-3
weight_decay: 0.05
max_gradient_norm: 5.0
warmup_steps: 30
decay_share: 0.7
save_every: 1000
