# A very small generator, to check a machine or a launcher in under a minute. Its pictures are blurs.
task: generator
image_size: [48, 80]
vae: builtin
text_encoder: {hidden_size: 16, intermediate_size: 16, num_hidden_layers: 1, num_attention_heads: 2}
unet: {block_out_channels: [24, 24], attention_levels: [1], layers_per_block: 1, num_attention_heads: 2, norm_num_groups: 4}
controlnet:
  class_token_dim: 8
  box_channels: [8, 8, 8]
  map_cells: 40
  map_channels: [4, 4, 4, 4]
  map_pooled_size: [6, 10]
  geometry_channels: [16]
  overlap_channels: [8]
scheduler: {prediction_type: sample}
num_inference_steps: 4
scenes: 4
reword_captions: true
own_timestep_share: 1.0
min_snr: 2.5
steps: 60
optimizer: muon
learning_rate: 1.0e-2
