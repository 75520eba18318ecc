# MagicDrive's 16-frame video model, from a 224x400 image model, on 8 GPUs with one clip each.
# A window is consecutive samples, so give a dataroot that is labelled at the rate you want: the published model's is 12 Hz.
task: generator
data: data/nuscenes
split: train
start_from: runs/magicdrive-224x400
unet: {temporal_frames: 16}
video: {window: 16, keyframes: magicdrive}
trained: [unet.*.temporal.*, unet.*.attn1.to_q.*, unet.*.neighbour_*, unet.*.connector.*]
shared_noise: false
condition_dropout: 0
steps: 80000
gradient_checkpointing: true
learning_rate: 8.0e-5
warmup_steps: 375
save_every: 1000
