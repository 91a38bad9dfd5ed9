# The NTCF paper's Table 2, shortened, with the other objectives and LightGCN++ beside it.
epochs: 80
backbones: [lightgcn]
ssl: [none, simgcl, xsimgcl, lightgcl, recdcl, nlgcl, sgl, ncl, directau]
baselines: [none]
against: bare
variants:
  lightgcnpp: {backbone: lightgcnpp}
  ntcf: {backbone: ntcf}
  ntcf-simgcl: {backbone: ntcf, ssl: simgcl}
  ntcf-nlgcl: {backbone: ntcf, ssl: nlgcl}
