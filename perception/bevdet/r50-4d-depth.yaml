# BEVDet4D with depth supervision at its published size, on 8 GPUs with 8 samples each. Set data to your dataroot.
task: head
head: bevdet
data: data/nuscenes
split: train
imagenet: true
config:
  neck_width: 512
  depth_net: camera_aware
  depths: [1, 60, 0.5]
  bev_width: 80
  history: 1
  encoder_widths: [160, 320, 640]
  detection_weight: 6
  depth_weight: 3
steps: 40000
batch_size: 8
learning_rate: 2.0e-4
max_gradient_norm: 5.0
ema: 0.999
class_balance: 1.0
warmup_steps: 200
