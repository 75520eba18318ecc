# The small ThinkTwice, over the built-in BEVDet's image encoder and a trained teacher.
extends: builtin-teacher.yaml
encoder_from: null
start_from: runs/thinktwice-teacher/final
frozen: [encoder.camera.*, teacher.*]
config:
  teacher_only: false
steps: 3000
batch_size: 8
