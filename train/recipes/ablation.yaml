# The built-in generator on a small budget, for benchmarks/ablation.py, which changes one thing at a time.
extends: builtin.yaml
data: runs/sim
steps: 500
batch_size: 8
learning_rate: 2.0e-3
