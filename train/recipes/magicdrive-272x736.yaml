# MagicDrive at 272x736, for 400 epochs.
extends: magicdrive-224x400.yaml
image_size: [272, 736]
keep_width: 0.92
controlnet: {map_pooled_size: [34, 92]}
steps: 469000
