# The HRCF paper's comparison with HGCF, by the number of layers.
data: amazon-cd
recipe: paper
refit: true
backbones: [hgcf, hrcf]
baselines: [none]
vary:
  backbone.layers: [2, 3, 4, 5, 6, 7, 8, 9, 10]
