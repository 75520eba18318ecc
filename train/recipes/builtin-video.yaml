# The built-in temporal weights. All but a few layers of the image model stay frozen, so that they fit in 3 MB.
task: generator
start_from: builtin
unet: {temporal_frames: 2, causal: true}
controlnet: {motion_channels: [128, 128, 96]}
video: {window: 2, overlap: 1, keyframes: previous_and_own}
trained:
  - controlnet.link_encoders.motion.*
  - controlnet.output_convs.*
  - controlnet.down_blocks.0.resnets.*
  - unet.*.temporal.*
  - unet.*.attn1.to_[qk].*
  - unet.up_blocks.2.*
  - unet.conv_out.*
given_timestep: 80
given_share: 0.85
scenes: 2400
scenes_per_step: 1.2
reword_captions: true
condition_dropout: 0.06
layer_dropout: 0.04
noise_emphasis: 1.8
min_snr: 4
foreground_weight: 2.0
steps: 3000
batch_size: 12
optimizer: muon
learning_rate: 2.0e-3
warmup_steps: 50
decay_share: 0.6
save_every: 1000
