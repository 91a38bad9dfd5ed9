# NTCF's published grid as a W&B sweep. From the repository's root:
#   wandb sweep experiments/ntcf_sweep.yaml, then the `wandb agent` command that it prints.
program: train.py
method: grid
metric: {name: best/ndcg@10, goal: maximize}
command: ["${env}", "${interpreter}", "${program}", "${args}"]
parameters:
  data: {value: grocery}
  recipe: {value: paper}
  logger: {value: wandb}
  backbone: {value: ntcf}
  backbone.layers: {values: [1, 2, 3, 4]}
  backbone.tau: {values: [0.05, 0.1, 0.2, 0.4]}
  backbone.dropout: {values: [0.0, 0.1, 0.2, 0.3]}
