# The NTCF paper's other methods on MovieLens 1M. NeuMF has the shape that RecBole-GNN tuned there.
data: ml-1m
backbones: [impgcn, fkan]
baselines: [popularity, itemknn, ease, ultragcn]
against: popularity
epochs: 60
variants:
  neumf:
    {baseline: neumf, baseline.hidden: [32, 16, 8], baseline.dropout: 0, epochs: 10,
     validate_every: 1, valid_users: 10000}
