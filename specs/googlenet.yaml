name: googlenet
description: Szegedy et al. 2014, as torchvision builds it, without auxiliary heads
input: 224x224x3
vars: {classes: 1000}

blocks:
  conv_bn:
    args: {filters: required, kernel: required, stride: 1}
    layers:
      - conv: {filters: filters, kernel: kernel, stride: stride, padding: kernel // 2, bias: false}
      - batchnorm: {activation: relu}

  inception:
    args: {n1: required, reduce3: required, n3: required, reduce5: required, n5: required, proj: required}
    layers:
      - conv_bn: {name: one, filters: n1, kernel: 1}
      - conv_bn: {from: input, filters: reduce3, kernel: 1}
      - conv_bn: {name: three, filters: n3, kernel: 3}
      - conv_bn: {from: input, filters: reduce5, kernel: 1}
      - conv_bn: {name: five, filters: n5, kernel: 3}  # 5x5 in the paper, 3x3 in torchvision
      - maxpool: {from: input, kernel: 3, stride: 1, padding: 1, ceil_mode: true}
      - conv_bn: {name: pooled, filters: proj, kernel: 1}
      - concat: [one, three, five, pooled]

layers:
  - conv_bn: {filters: 64, kernel: 7, stride: 2}
  - maxpool: {kernel: 3, stride: 2, ceil_mode: true}
  - conv_bn: {filters: 64, kernel: 1}
  - conv_bn: {filters: 192, kernel: 3}
  - maxpool: {kernel: 3, stride: 2, ceil_mode: true}
  - inception: {name: 3a, n1: 64, reduce3: 96, n3: 128, reduce5: 16, n5: 32, proj: 32}
  - inception: {name: 3b, n1: 128, reduce3: 128, n3: 192, reduce5: 32, n5: 96, proj: 64}
  - maxpool: {kernel: 3, stride: 2, ceil_mode: true}
  - inception: {name: 4a, n1: 192, reduce3: 96, n3: 208, reduce5: 16, n5: 48, proj: 64}
  - inception: {name: 4b, n1: 160, reduce3: 112, n3: 224, reduce5: 24, n5: 64, proj: 64}
  - inception: {name: 4c, n1: 128, reduce3: 128, n3: 256, reduce5: 24, n5: 64, proj: 64}
  - inception: {name: 4d, n1: 112, reduce3: 144, n3: 288, reduce5: 32, n5: 64, proj: 64}
  - inception: {name: 4e, n1: 256, reduce3: 160, n3: 320, reduce5: 32, n5: 128, proj: 128}
  - maxpool: {kernel: 2, ceil_mode: true}
  - inception: {name: 5a, n1: 256, reduce3: 160, n3: 320, reduce5: 32, n5: 128, proj: 128}
  - inception: {name: 5b, n1: 384, reduce3: 192, n3: 384, reduce5: 48, n5: 128, proj: 128}
  - global_avgpool
  - dropout: 0.2
  - dense: classes

expect: {output: 1000, params: 6624904, macs: 1498376192}
