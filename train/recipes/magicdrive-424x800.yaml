# MagicDrive at 424x800, for 450 epochs.
extends: magicdrive-224x400.yaml
image_size: [424, 800]
controlnet: {map_cells: 400}
steps: 527000
batch_size: 1
accumulation: 3
gradient_checkpointing: true
