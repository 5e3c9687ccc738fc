name: resnet34
description: He et al. 2015, as torchvision builds it
input: 224x224x3
vars: {width: 64, classes: 1000}

blocks:
  conv_bn: {network: resnet50, block: conv_bn}
  basic: {network: resnet18, block: basic}

layers:
  - conv_bn: {name: conv1, filters: width, kernel: 7, stride: 2}
  - maxpool: {kernel: 3, stride: 2, padding: 1}
  - basic: {name: conv2_x, filters: width, repeat: 3, stride: 1}
  - basic: {name: conv3_x, filters: 2 * width, repeat: 4}
  - basic: {name: conv4_x, filters: 4 * width, repeat: 6}
  - basic: {name: conv5_x, filters: 8 * width, repeat: 3}
  - global_avgpool
  - dense: classes

expect: {output: 1000, params: 21797672, macs: 3663761408}
