# The HRCF paper's comparison with HGCF, by width.
data: amazon-cd
recipe: paper
refit: true
backbones: [hgcf, hrcf]
baselines: [none]
vary:
  backbone.dim: [20, 30, 40, 50]
