# The NTCF paper's Table 2: each objective on LightGCN and on NTCF.
data: kindle
seeds: [0, 1, 2, 3, 4]
backbones: [lightgcn, ntcf]
ssl: [none, simgcl, lightgcl, recdcl, nlgcl]
