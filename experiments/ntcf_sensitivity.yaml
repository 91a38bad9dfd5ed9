# The NTCF paper's Figure 2: one option at a time, around layers 3, tau 0.1 and dropout 0.2.
data: kindle
seeds: [0, 1, 2, 3, 4]
backbones: [ntcf]
baselines: [none]
variants:
  layers 1: {backbone.layers: 1}
  layers 2: {backbone.layers: 2}
  layers 4: {backbone.layers: 4}
  tau 0.05: {backbone.tau: 0.05}
  tau 0.2: {backbone.tau: 0.2}
  tau 0.4: {backbone.tau: 0.4}
  dropout 0: {backbone.dropout: 0.0}
  dropout 0.1: {backbone.dropout: 0.1}
  dropout 0.3: {backbone.dropout: 0.3}
