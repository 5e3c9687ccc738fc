name: r3d_18
description: Tran et al. 2017, a video ResNet, as torchvision builds it
layout: dhwc  # frames x height x width x channels
input: 16x112x112x3
vars: {width: 64, classes: 400}

blocks:
  conv_bn: {network: resnet50, block: conv_bn}
  basic: {network: resnet18, block: basic}

layers:
  - conv: {name: stem, filters: width, kernel: 3x7x7, stride: 1x2x2, padding: 1x3x3, bias: false}
  - batchnorm: {activation: relu}
  - basic: {name: layer1, filters: width, repeat: 2, stride: 1}
  - basic: {name: layer2, filters: 2 * width, repeat: 2}
  - basic: {name: layer3, filters: 4 * width, repeat: 2}
  - basic: {name: layer4, filters: 8 * width, repeat: 2}
  - global_avgpool
  - dense: classes

expect: {output: 400, params: 33371472, macs: 40696553472}
