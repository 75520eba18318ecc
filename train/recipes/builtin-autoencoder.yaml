# The built-in autoencoder: 4x4 patches in, 16 channels at an eighth of the image's size out.
task: autoencoder
vae:
  in_channels: 48
  out_channels: 48
  latent_channels: 16
  block_out_channels: [64, 80]
  down_block_types: [DownEncoderBlock2D, DownEncoderBlock2D]
  up_block_types: [UpDecoderBlock2D, UpDecoderBlock2D]
  layers_per_block: 1
  norm_num_groups: 1  # statistics that differ little between a crop and a whole image
  mid_block_add_attention: false
  use_quant_conv: false
  use_post_quant_conv: false
scenes: 450
crop_size: [64, 64]
steps: 9000
batch_size: 12
optimizer: muon
learning_rate: 2.0e-3
warmup_steps: 50
decay_share: 0.7
