name: squeezenet1_1
description: Iandola et al. 2016, version 1.1, as torchvision builds it
input: 224x224x3
vars: {classes: 1000}

blocks:
  fire:
    args: {squeeze: required}
    layers:
      - conv: {name: squeezed, filters: squeeze, kernel: 1, activation: relu}
      - conv: {name: expand1, filters: 4 * squeeze, kernel: 1, activation: relu}
      - conv: {name: expand3, from: squeezed, filters: 4 * squeeze, kernel: 3, padding: 1, activation: relu}
      - concat: [expand1, expand3]

layers:
  # Designed for 227x227; at 224 it leaves the last row and column unread.
  - conv: {filters: 64, kernel: 3, stride: 2, activation: relu, ignore: unread-pixels}
  - maxpool: {kernel: 3, stride: 2, ceil_mode: true}
  - fire: {squeeze: 16, repeat: 2}
  - maxpool: {kernel: 3, stride: 2, ceil_mode: true}
  - fire: {squeeze: 32, repeat: 2}
  - maxpool: {kernel: 3, stride: 2, ceil_mode: true}
  - fire: {squeeze: 48, repeat: 2}
  - fire: {squeeze: 64, repeat: 2}
  - dropout: 0.5
  - conv: {filters: classes, kernel: 1, activation: relu}
  - global_avgpool

expect: {output: 1000, params: 1235496, macs: 349151936}
