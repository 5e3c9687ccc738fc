name: mobilenet_v1
description: Howard et al. 2017, as Keras builds it
input: 224x224x3
vars: {width_mult: 1, classes: 1000}

blocks:
  separated:
    args: {filters: required, stride: 1}
    layers:
      # Before a stride, Keras pads the bottom and right only.
      - pad: {amount: [[0, 1], [0, 1]], when: stride == 2}
      - depthwise: {kernel: 3, stride: stride, padding: same if stride == 1 else valid, bias: false}
      - batchnorm: {activation: relu6}
      - conv: {filters: floor(filters * width_mult), kernel: 1, bias: false}
      - batchnorm: {activation: relu6}

layers:
  - conv: {filters: floor(32 * width_mult), kernel: 3, stride: 2, padding: same, bias: false}
  - batchnorm: {activation: relu6}
  - separated: {filters: 64}
  - separated: {filters: 128, stride: 2}
  - separated: {filters: 128}
  - separated: {filters: 256, stride: 2}
  - separated: {filters: 256}
  - separated: {filters: 512, stride: 2}
  - separated: {filters: 512, repeat: 5}
  - separated: {filters: 1024, stride: 2}
  - separated: {filters: 1024}
  - global_avgpool: {keepdims: true}
  - dropout: 0.001
  - conv: {filters: classes, kernel: 1}
  - flatten
  - softmax

expect: {output: 1000, params: 4231976, macs: 568740352}
