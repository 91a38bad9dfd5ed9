# The NTCF paper's Table 1 and its ablations, with the default recipe. Validation picks NGCF's depth.
backbones: [ntcf, fkan, lightgcn]
baselines: [itemknn, popularity]
against: ntcf
variants:
  ntcf without curvature: {backbone: ntcf, backbone.tau: .inf}
  ntcf with mean pooling: {backbone: ntcf, backbone.pooling: mean}
  ntcf from random weights: {backbone: ntcf, backbone.start: random, dense_lr: 3.0e-4}
  ntcf 1 layer: {backbone: ntcf, backbone.layers: 1}
  ngcf 1 layer: {backbone: ngcf, backbone.layers: 1}
  ngcf 2 layers: {backbone: ngcf, backbone.layers: 2}
  ngcf 3 layers: {backbone: ngcf}
