name: mobilenet_v3_small
description: Howard et al. 2019, as torchvision builds it
input: 224x224x3
vars: {classes: 1000}

blocks:
  conv_bn: {network: mobilenet_v2, block: conv_bn}

  squeeze_excite:
    layers:
      - global_avgpool: {keepdims: true}
      - conv: {filters: round_to(channels // 4), kernel: 1, activation: relu}
      - conv: {filters: input_channels, kernel: 1, activation: hardsigmoid}
      - multiply: [input, prev]

  bneck:
    args: {filters: required, hidden: required, kernel: 5, stride: 1, se: true, act: hardswish}
    layers:
      - conv_bn: {name: expand, filters: hidden, act: act, when: hidden != channels}
      - conv_bn: {name: filter, filters: hidden, kernel: kernel, stride: stride, groups: hidden,
                  act: act}
      - squeeze_excite: {when: se}
      - conv_bn: {name: project, filters: filters, act: none}
      - add: {from: [prev, input], when: stride == 1 and channels == input_channels}

layers:
  - conv_bn: {filters: 16, kernel: 3, stride: 2, act: hardswish}
  - bneck: {filters: 16, hidden: 16, kernel: 3, stride: 2, act: relu}
  - bneck: {filters: 24, hidden: 72, kernel: 3, stride: 2, act: relu, se: false}
  - bneck: {filters: 24, hidden: 88, kernel: 3, act: relu, se: false}
  - bneck: {filters: 40, hidden: 96, stride: 2}
  - bneck: {filters: 40, hidden: 240, repeat: 2}
  - bneck: {filters: 48, hidden: 120}
  - bneck: {filters: 48, hidden: 144}
  - bneck: {filters: 96, hidden: 288, stride: 2}
  - bneck: {filters: 96, hidden: 576, repeat: 2}
  - conv_bn: {filters: 576, act: hardswish}
  - global_avgpool
  - dense: {units: 1024, activation: hardswish}
  - dropout: 0.2
  - dense: classes

expect: {output: 1000, params: 2542856, macs: 56510400}
