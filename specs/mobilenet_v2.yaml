name: mobilenet_v2
description: Sandler et al. 2018, as torchvision builds it
input: 224x224x3
vars: {width_mult: 1, classes: 1000}

blocks:
  conv_bn:
    args: {filters: required, kernel: 1, stride: 1, groups: 1, act: relu6}
    layers:
      - conv: {filters: filters, kernel: kernel, stride: stride, padding: kernel // 2,
               groups: groups, bias: false}
      - batchnorm: {activation: act}

  inverted:  # t, c and s as in the paper's table
    args: {t: 6, c: required, s: 1, stride: s if index == 0 else 1}
    layers:
      - conv_bn: {name: expand, filters: t * channels, when: t > 1}
      - conv_bn: {name: filter, filters: channels, kernel: 3, stride: stride, groups: channels}
      - conv_bn: {name: project, filters: round_to(c * width_mult), act: none}
      - add: {from: [prev, input], when: stride == 1 and channels == input_channels}

layers:
  - conv_bn: {filters: round_to(32 * width_mult), kernel: 3, stride: 2}
  - inverted: {c: 16, t: 1}
  - inverted: {c: 24, repeat: 2, s: 2}
  - inverted: {c: 32, repeat: 3, s: 2}
  - inverted: {c: 64, repeat: 4, s: 2}
  - inverted: {c: 96, repeat: 3}
  - inverted: {c: 160, repeat: 3, s: 2}
  - inverted: {c: 320}
  - conv_bn: {filters: "round_to(1280 * max(1, width_mult))"}
  - global_avgpool
  - dropout: 0.2
  - dense: classes

expect: {output: 1000, params: 3504872, macs: 300774272}
