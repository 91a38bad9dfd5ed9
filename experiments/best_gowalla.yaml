# The best configuration that we found for Gowalla at width 64, by validation. For `arborec train`.
data: gowalla
backbone: lightgcn
backbone.layers: 4
ssl: xsimgcl
ssl.weight: 0.05
ssl.temperature: 0.12
ssl.eps: 0.3
ssl.rows: 2048
sampler: interactions
lr: 0.04
weight_decay: 1.0e-08
epochs: 120
validate_every: 20
refit: true
