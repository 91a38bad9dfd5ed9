# The NTCF paper's Table 1. It uses kindle, pinterest and yelp.
data: kindle
seeds: [0, 1, 2, 3, 4]
backbones: [ntcf, ngcf, lightgcn, impgcn, fkan]
baselines: [neumf, ultragcn, popularity, itemknn]
against: ntcf
