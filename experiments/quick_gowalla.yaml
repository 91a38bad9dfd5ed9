# The best 40 epochs that we found for Gowalla at width 64, by validation. For `arborec train`.
data: gowalla
backbone: lightgcn
ssl: xsimgcl
ssl.weight: 0.05
ssl.temperature: 0.12
ssl.rows: 2048
sampler: interactions
lr: 0.06
weight_decay: 3.0e-09
epochs: 40
validate_every: 20
refit: true
