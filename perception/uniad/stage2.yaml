# Every part, over a frozen encoder: 20 epochs on 8 GPUs. start_from may also be uniad_base_track_map.pth.
extends: stage1.yaml
encoder_from: null
start_from: runs/stage1
frozen: encoder.*
config: {forecasting: true, history: 2}
steps: 70300
