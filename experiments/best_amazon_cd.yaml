# The best configuration that we found for Amazon-CD at width 64, by validation. For `arborec train`.
data: amazon-cd
backbone: lightgcn
loss: softmax
loss.temperature: 0.2
lr: 0.02
weight_decay: 2.6e-08
epochs: 100
refit: true
