name: shufflenet_v2_x1_0
description: Ma et al. 2018, as torchvision builds it
input: 224x224x3
vars: {width: 116, classes: 1000}

blocks:
  conv_bn: {network: mobilenet_v2, block: conv_bn}

  branch:
    args: {filters: required, stride: 1}
    layers:
      - conv_bn: {filters: filters, act: relu}
      - conv_bn: {filters: filters, kernel: 3, stride: stride, groups: filters, act: none}
      - conv_bn: {filters: filters, act: relu}

  down:
    args: {filters: required}
    layers:
      - conv_bn: {filters: channels, kernel: 3, stride: 2, groups: channels, act: none}
      - conv_bn: {name: left, filters: filters / 2, act: relu}
      - branch: {name: right, from: input, filters: filters / 2, stride: 2}
      - concat: [left, right]
      - channel_shuffle: 2

  unit:
    layers:
      - split: {name: half, parts: 2}
      - branch: {from: half.1, filters: channels}
      - concat: [half, prev]
      - channel_shuffle: 2

layers:
  - conv_bn: {name: conv1, filters: 24, kernel: 3, stride: 2, act: relu}
  - maxpool: {kernel: 3, stride: 2, padding: 1}
  - down: {name: down2, filters: width}
  - unit: {name: stage2, repeat: 3}
  - down: {name: down3, filters: 2 * width}
  - unit: {name: stage3, repeat: 7}
  - down: {name: down4, filters: 4 * width}
  - unit: {name: stage4, repeat: 3}
  - conv_bn: {name: conv5, filters: 1024, act: relu}
  - global_avgpool
  - dense: classes

expect: {output: 1000, params: 2278604, macs: 144907992}
