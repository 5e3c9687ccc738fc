name: crnn
description: Shi et al. 2015, for reading text, with PyTorch's LSTM and three batchnorms
input: 32x100x1
vars: {hidden: 256, classes: 37}  # 26 letters, 10 digits and the blank
ignore: redundant-bias

blocks:
  conv_bn:
    args: {filters: required, kernel: 3, padding: 1}
    layers:
      - conv: {filters: filters, kernel: kernel, padding: padding}
      - batchnorm: {activation: relu}

  recurrent:
    args: {units: required}
    layers:
      - lstm: {units: hidden, biases: 2, bidirectional: true}
      - dense: {units: units, per_position: true}

layers:
  - conv: {filters: 64, kernel: 3, padding: 1, activation: relu}
  - maxpool: 2
  - conv: {filters: 128, kernel: 3, padding: 1, activation: relu}
  - maxpool: 2
  - conv_bn: 256
  - conv: {filters: 256, kernel: 3, padding: 1, activation: relu}
  - maxpool: {kernel: 2, stride: 2x1, padding: 0x1}  # halves the height alone
  - conv_bn: 512
  - conv: {filters: 512, kernel: 3, padding: 1, activation: relu}
  - maxpool: {kernel: 2, stride: 2x1, padding: 0x1}
  - conv_bn: {filters: 512, kernel: 2, padding: 0}
  - mean: {name: columns, axes: height}  # one row is left, and each column becomes a step
  - recurrent: hidden
  - recurrent: classes

expect: {output: 26x37, params: 8331301, macs: 705143808}
