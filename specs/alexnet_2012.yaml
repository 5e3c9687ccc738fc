name: alexnet_2012
description: Krizhevsky et al. 2012, as courses teach it, on one GPU
input: 227x227x3  # the paper says 224, which does not give its 55x55
vars: {gpus: 1, classes: 1000}  # the paper splits three convolutions over 2

layers:
  - conv: {name: conv1, filters: 96, kernel: 11, stride: 4, activation: relu}
  - lrn: {size: 5, alpha: 5e-4, offset: 2}
  - maxpool: {kernel: 3, stride: 2}
  - conv: {name: conv2, filters: 256, kernel: 5, padding: 2, groups: gpus, activation: relu}
  - lrn: {size: 5, alpha: 5e-4, offset: 2}
  - maxpool: {kernel: 3, stride: 2}
  - conv: {name: conv3, filters: 384, kernel: 3, padding: 1, activation: relu}
  - conv: {name: conv4, filters: 384, kernel: 3, padding: 1, groups: gpus, activation: relu}
  - conv: {name: conv5, filters: 256, kernel: 3, padding: 1, groups: gpus, activation: relu}
  - maxpool: {kernel: 3, stride: 2}
  - flatten
  - dense: {name: fc6, units: 4096, activation: relu}
  - dropout: 0.5
  - dense: {name: fc7, units: 4096, activation: relu}
  - dropout: 0.5
  - dense: {name: fc8, units: classes, activation: softmax}

expect: {output: 1000, params: 62378344, macs: 1135256096}
