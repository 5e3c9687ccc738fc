name: resnet18
description: He et al. 2015, as torchvision builds it
input: 224x224x3
vars: {width: 64, classes: 1000}

blocks:
  conv_bn: {network: resnet50, block: conv_bn}

  basic:
    args: {filters: required, stride: 2 if index == 0 else 1}
    layers:
      - conv_bn: {filters: filters, kernel: 3, stride: stride}
      - conv_bn: {name: residual, filters: filters, kernel: 3, act: none}
      - conv_bn: {name: shortcut, from: input, when: stride > 1,
                  filters: filters, kernel: 1, stride: stride, act: none}
      - add: {from: [residual, shortcut], activation: relu}

layers:
  - conv_bn: {name: conv1, filters: width, kernel: 7, stride: 2}
  - maxpool: {kernel: 3, stride: 2, padding: 1}
  - basic: {name: conv2_x, filters: width, repeat: 2, stride: 1}
  - basic: {name: conv3_x, filters: 2 * width, repeat: 2}
  - basic: {name: conv4_x, filters: 4 * width, repeat: 2}
  - basic: {name: conv5_x, filters: 8 * width, repeat: 2}
  - global_avgpool
  - dense: classes

expect: {output: 1000, params: 11689512, macs: 1814073344}
