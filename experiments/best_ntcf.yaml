# NTCF with weight-free layers, tuned on grocery, for `arborec train`.
# It is not the paper's model.
backbone: ntcf
backbone.layer: light
backbone.pooling: mean
backbone.max_depth: layers
backbone.tau: 0.05
# These suit grocery. On other data, delete them or run `arborec tune`.
backbone.reg: 0.00488
lr: 0.0692
weight_decay: 5.66e-06
