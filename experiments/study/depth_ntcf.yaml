# The NTCF paper's Proposition 2. Both get the same penalty weight, and initialisation and learning rate.
backbones: [ntcf, ngcf]
baselines: [none]
backbone.reg: 1.0e-4
epochs: 150
vary:
  backbone.layers: [1, 2, 4, 6, 8]
