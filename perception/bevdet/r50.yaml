# BEVDet at its published size: 24 epochs of nuScenes train on 8 GPUs with 8 samples each. Set data to your dataroot.
task: head
head: bevdet
data: data/nuscenes
split: train
imagenet: true
config: {velocity_weight: 0.2}
steps: 10550
batch_size: 8
learning_rate: 2.0e-4
weight_decay: 1.0e-7
max_gradient_norm: 5.0
ema: 0.999
warmup_steps: 200
