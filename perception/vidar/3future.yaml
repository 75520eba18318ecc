# ViDAR at its published size: 24 epochs of an eighth of nuScenes train on 8 GPUs. Set data to your dataroot.
task: head
head: vidar
data: data/nuscenes
split: train
imagenet: true
frozen: [encoder.backbone.resnet.conv1.*, encoder.backbone.resnet.layer1.*]
steps: 10550
learning_rate: 2.0e-4
max_gradient_norm: 35
warmup_steps: 500
decay_share: 0.9
