name: m5_audio
description: Dai et al. 2016, the M5 for raw waveforms, with same padding
layout: lc  # samples x channels
input: 32000x1  # four seconds at 8 kHz
vars: {width: 128, classes: 10}

blocks:
  stage:
    args: {filters: required, kernel: 3, stride: 1}
    layers:
      - conv: {filters: filters, kernel: kernel, stride: stride, padding: same, bias: false}
      - batchnorm: {activation: relu}
      - maxpool: {kernel: 4, padding: same}

layers:
  - stage: {filters: width, kernel: 80, stride: 4}
  - stage: width
  - stage: 2 * width
  - stage: 4 * width
  - global_avgpool
  - dense: classes

expect: {output: 10, params: 558090, macs: 278533120}
