name: densenet121
description: Huang et al. 2016, as torchvision builds it
input: 224x224x3
vars: {growth: 32, classes: 1000}

blocks:
  dense_layer:
    layers:
      - batchnorm: {activation: relu}
      - conv: {filters: 4 * growth, kernel: 1, bias: false}
      - batchnorm: {activation: relu}
      - conv: {filters: growth, kernel: 3, padding: 1, bias: false}
      - concat: [input, prev]

  transition:
    layers:
      - batchnorm: {activation: relu}
      - conv: {filters: channels // 2, kernel: 1, bias: false}
      - avgpool: 2

layers:
  - conv: {filters: 64, kernel: 7, stride: 2, padding: 3, bias: false}
  - batchnorm: {activation: relu}
  - maxpool: {kernel: 3, stride: 2, padding: 1}
  - dense_layer: {name: block1, repeat: 6}
  - transition
  - dense_layer: {name: block2, repeat: 12}
  - transition
  - dense_layer: {name: block3, repeat: 24}
  - transition
  - dense_layer: {name: block4, repeat: 16}
  - batchnorm: {activation: relu}
  - global_avgpool
  - dense: classes

expect: {output: 1000, params: 7978856, macs: 2834161664}
