# The two ablations in the NTCF paper's Table 1.
data: kindle
seeds: [0, 1, 2, 3, 4]
backbones: [ntcf]
variants:
  ntcf without curvature: {backbone: ntcf, backbone.tau: .inf}
  ntcf with mean pooling: {backbone: ntcf, backbone.pooling: mean}
