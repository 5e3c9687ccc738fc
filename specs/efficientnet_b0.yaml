name: efficientnet_b0
description: Tan and Le 2019, as torchvision builds it
input: 224x224x3
vars: {classes: 1000}

blocks:
  conv_bn:
    args: {filters: required, kernel: 1, stride: 1, groups: 1, act: silu}
    layers:
      - conv: {filters: filters, kernel: kernel, stride: stride, padding: kernel // 2,
               groups: groups, bias: false}
      - batchnorm: {activation: act}

  squeeze_excite:
    args: {hidden: required}
    layers:
      - global_avgpool: {keepdims: true}
      - conv: {filters: hidden, kernel: 1, activation: silu}
      - conv: {filters: input_channels, kernel: 1, activation: sigmoid}
      - multiply: [input, prev]

  mbconv:
    args: {filters: required, kernel: 3, expand: 6, first_stride: 1,
           stride: first_stride if index == 0 else 1}
    layers:
      - conv_bn: {filters: expand * channels, when: expand > 1}
      - conv_bn: {filters: channels, kernel: kernel, stride: stride, groups: channels}
      - squeeze_excite: {hidden: input_channels // 4}
      - conv_bn: {filters: filters, act: none}
      - add: {from: [prev, input], when: stride == 1 and channels == input_channels}

layers:
  - conv_bn: {filters: 32, kernel: 3, stride: 2}
  - mbconv: {filters: 16, expand: 1}
  - mbconv: {filters: 24, repeat: 2, first_stride: 2}
  - mbconv: {filters: 40, repeat: 2, first_stride: 2, kernel: 5}
  - mbconv: {filters: 80, repeat: 3, first_stride: 2}
  - mbconv: {filters: 112, repeat: 3, kernel: 5}
  - mbconv: {filters: 192, repeat: 4, first_stride: 2, kernel: 5}
  - mbconv: {filters: 320}
  - conv_bn: {filters: 1280}
  - global_avgpool
  - dropout: 0.2
  - dense: classes

expect: {output: 1000, params: 5288548, macs: 385814752}
