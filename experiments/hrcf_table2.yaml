# The HRCF paper's Table 2 on Amazon-CD, at its width, with each method's default recipe.
# The backbones stop at 60 epochs, to keep the table to a quarter of an hour.
data: amazon-cd
refit: true
baselines: [wrmf, vaecf, transcf, cml, lrml, sml, hae, hvae]
against: hgcf
backbone.dim: 50
baseline.dim: 50
variants:
  mf: {backbone: mf, epochs: 60}
  ngcf: {backbone: ngcf, epochs: 60}
  lightgcn: {backbone: lightgcn, epochs: 60}
  hgcf: {backbone: hgcf, epochs: 60}
  hrcf: {backbone: hrcf, epochs: 60}
