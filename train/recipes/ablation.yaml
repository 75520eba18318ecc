# The built-in generator on a small budget, for benchmarks/ablation.py, which changes one thing at a time.
extends: builtin.yaml
data: runs/sim
unet: {block_out_channels: [80, 96, 96]}
controlnet: {geometry_channels: [96, 80]}
steps: 500
batch_size: 8
