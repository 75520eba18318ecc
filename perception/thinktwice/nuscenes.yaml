# ThinkTwice near its published size, for 24 epochs of nuScenes train on 8 GPUs. Its teacher is trained beside it.
task: head
head: thinktwice
data: data/nuscenes
split: train
imagenet: true
steps: 21100
batch_size: 4
learning_rate: 1.0e-4
weight_decay: 1.0e-7
max_gradient_norm: 100
warmup_steps: 1000
decay_share: 0.9
