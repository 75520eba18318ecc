# UniAD at its published size, tracking and the map: 6 epochs of nuScenes train on 8 GPUs. Set data to your dataroot.
task: head
head: uniad
data: data/nuscenes
split: train
encoder_from: bevformer_r101_dcn_24ep.pth  # or a ViDAR, to start from its pre-training
frozen: encoder.backbone.resnet.*
config: {forecasting: false, history: 4}
steps: 21100
learning_rate: 2.0e-4
max_gradient_norm: 35
warmup_steps: 500
decay_share: 0.9
