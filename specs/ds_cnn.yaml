name: ds_cnn
description: Zhang et al. 2017, for keyword spotting, as MLPerf Tiny builds it
input: 49x10x1  # one second, as 49 frames of 10 MFCCs
vars: {width: 64, depth: 4, classes: 12}
ignore: redundant-bias

blocks:
  separated:
    layers:
      - depthwise: {kernel: 3, padding: same}
      - batchnorm: {activation: relu}
      - conv: {filters: channels, kernel: 1}
      - batchnorm: {activation: relu}

layers:
  - conv: {filters: width, kernel: 10x4, stride: 2, padding: same}
  - batchnorm: {activation: relu}
  - dropout: 0.2
  - separated: {repeat: depth}
  - dropout: 0.4
  - global_avgpool
  - dense: {units: classes, activation: softmax}

expect: {output: 12, params: 23756, macs: 2656768}
