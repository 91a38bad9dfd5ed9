# The HRCF paper's comparison with HGCF, after 20, 60 and 100 epochs.
data: amazon-cd
recipe: paper
refit: true
backbones: [hgcf, hrcf]
baselines: [none]
vary:
  epochs: [20, 60, 100]
