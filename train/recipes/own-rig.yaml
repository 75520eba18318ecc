# A published checkpoint on your own cameras. It gains the geometry input, which tells it where everything is in each view.
# train/own_data.py makes the dataroot.
task: generator
data: data/own
start_from: flymin/MagicDrive-424x800-450ep
base_licence: see the checkpoint's page; it derives from Stable Diffusion 1.5 and nuScenes
controlnet: {geometry_channels: [256, 256]}
trained: [controlnet.*, unet.*.neighbour_*, unet.*.connector.*]
frozen: [controlnet.box_encoder.class_tokens]
condition_dropout: 0.1
foreground_weight: 2.0
ema: 0.999
steps: 20000
accumulation: 2
gradient_checkpointing: true
learning_rate: 4.0e-5
warmup_steps: 200
save_every: 1000
picture_every: 1000
