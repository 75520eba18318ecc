# The built-in generator, from scratch, over the built-in autoencoder. For one of your own, add vae=ITS_FOLDER.
task: generator
vae: builtin
text_encoder: {hidden_size: 48, intermediate_size: 96, num_hidden_layers: 1, num_attention_heads: 2}
unet:
  block_out_channels: [64, 96, 96]
  attention_levels: [2]  # at 7x13 only, so that it is quick on a CPU
  layers_per_block: 1
  num_attention_heads: 4
  norm_num_groups: 8
  modulation_dim: 128
controlnet:
  class_token_dim: 16
  box_channels: [48, 48, 48]
  map_channels: [8, 8, 16, 16]
  geometry_channels: [96, 64]
  overlap_channels: [48]
scheduler:
  beta_schedule: scaled_linear
  beta_start: 0.00085
  beta_end: 0.012
  # A small network that predicts noise or velocity has to carry all of it through, and leaks it as blotches.
  prediction_type: sample
  # The last timestep is pure noise, so that the prompt alone decides how bright a scene is.
  rescale_betas_zero_snr: true
  timestep_spacing: trailing
num_inference_steps: 10
guidance_scale: 1.5
given_timestep: 80
scenes: 4000
scenes_per_step: 1.0
reword_captions: true
condition_dropout: 0.06
layer_dropout: 0.04
own_timestep_share: 0.3
given_share: 0.12
noise_emphasis: 1.8
min_snr: 4
foreground_weight: 2.0
steps: 6000
batch_size: 24
optimizer: muon
learning_rate: 2.0e-3
weight_decay: 0.03
warmup_steps: 50
decay_share: 0.6
save_every: 1000
