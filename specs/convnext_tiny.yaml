name: convnext_tiny
description: Liu et al. 2022, as torchvision builds it
input: 224x224x3
vars: {width: 96, classes: 1000}

blocks:
  convnext:
    layers:
      - depthwise: {kernel: 7, padding: 3}
      - layernorm
      - dense: {units: 4 * channels, per_position: true, activation: gelu}
      - dense: {units: input_channels, per_position: true}
      - scale
      - add: [prev, input]

  downsample:
    layers:
      - layernorm
      - conv: {filters: 2 * channels, kernel: 2, stride: 2}

layers:
  - conv: {name: patchify, filters: width, kernel: 4, stride: 4}
  - layernorm
  - convnext: {name: stage1, repeat: 3}
  - downsample
  - convnext: {name: stage2, repeat: 3}
  - downsample
  - convnext: {name: stage3, repeat: 9}
  - downsample
  - convnext: {name: stage4, repeat: 3}
  - global_avgpool
  - layernorm
  - dense: classes

expect: {output: 1000, params: 28589128, macs: 4455531264}
