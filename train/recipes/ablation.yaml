# The built-in generator on a small budget, for benchmarks/ablation.py, which changes one thing at a time.
extends: builtin.yaml
data: runs/sim
steps: 800
batch_size: 8
