name: vit_b_16
description: Dosovitskiy et al. 2020, as torchvision builds it
input: 224x224x3
vars: {patch: 16, width: 768, heads: width // 64, depth: 12, classes: 1000}

blocks:
  encoder:
    layers:
      - layernorm: {eps: 1e-6}
      - attention: heads
      - add: {name: attended, from: [prev, input]}
      - layernorm: {eps: 1e-6}
      - dense: {units: 4 * channels, per_position: true, activation: gelu}
      - dense: {units: input_channels, per_position: true}
      - add: [prev, attended]

layers:
  - conv: {name: patchify, filters: width, kernel: patch, stride: patch}
  - reshape: {name: patches, shape: [-1, width]}
  - learned: {name: class_token, shape: [1, width]}
  - concat: {name: tokens, from: [class_token, patches], axis: length}
  - learned: {name: positions, like: tokens}
  - add: [tokens, positions]
  - encoder: {name: encoder, repeat: depth}
  - layernorm: {eps: 1e-6}
  - select: 0
  - dense: classes

expect: {output: 1000, params: 86567656, macs: 17563828224}
