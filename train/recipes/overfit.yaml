# A small generator over Stable Diffusion's autoencoder, to learn a few real frames by heart. See benchmarks/overfit.py.
extends: builtin.yaml
data: data/nuscenes
vae: stabilityai/sd-vae-ft-mse
unet: {block_out_channels: [48, 64, 64]}
controlnet: {geometry_channels: [64], overlap_channels: null}
guidance_scale: 1
reword_captions: false
condition_dropout: 0
layer_dropout: 0
own_timestep_share: 0
given_share: 0
noise_emphasis: 4
foreground_weight: 0
steps: 900
batch_size: 1
learning_rate: 6.0e-3
weight_decay: 0
