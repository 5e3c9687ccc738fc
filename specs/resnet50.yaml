name: resnet50
description: He et al. 2015, as torchvision builds it (the 3×3 has the stride)
input: 224x224x3
vars: {width: 64, classes: 1000}

blocks:
  conv_bn:
    args: {filters: required, kernel: required, stride: 1, dilation: 1, act: relu}
    layers:
      - conv: {filters: filters, kernel: kernel, stride: stride, dilation: dilation,
               padding: kernel // 2 * dilation, bias: false}
      - batchnorm: {activation: act}

  bottleneck:
    args: {filters: required, stride: 2 if index == 0 else 1, dilation: 1}
    layers:
      - conv_bn: {name: reduce, filters: filters, kernel: 1}
      - conv_bn: {name: spatial, filters: filters, kernel: 3, stride: stride, dilation: dilation}
      - conv_bn: {name: expand, filters: 4 * filters, kernel: 1, act: none}
      - conv_bn: {name: shortcut, from: input, when: index == 0,
                  filters: 4 * filters, kernel: 1, stride: stride, act: none}
      - add: {from: [expand, shortcut], activation: relu}

layers:
  - conv_bn: {name: conv1, filters: width, kernel: 7, stride: 2}
  - maxpool: {kernel: 3, stride: 2, padding: 1}
  - bottleneck: {name: conv2_x, filters: width, repeat: 3, stride: 1}
  - bottleneck: {name: conv3_x, filters: 2 * width, repeat: 4}
  - bottleneck: {name: conv4_x, filters: 4 * width, repeat: 6}
  - bottleneck: {name: conv5_x, filters: 8 * width, repeat: 3}
  - global_avgpool
  - dense: classes

expect: {output: 1000, params: 25557032, macs: 4089184256}
