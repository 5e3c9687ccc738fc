name: resnet101
description: He et al. 2015, as torchvision builds it (the 3×3 has the stride)
input: 224x224x3
vars: {width: 64, classes: 1000}

blocks:
  conv_bn: {network: resnet50, block: conv_bn}
  bottleneck: {network: resnet50, block: bottleneck}

layers:
  - conv_bn: {name: conv1, filters: width, kernel: 7, stride: 2}
  - maxpool: {kernel: 3, stride: 2, padding: 1}
  - bottleneck: {name: conv2_x, filters: width, repeat: 3, stride: 1}
  - bottleneck: {name: conv3_x, filters: 2 * width, repeat: 4}
  - bottleneck: {name: conv4_x, filters: 4 * width, repeat: 23}
  - bottleneck: {name: conv5_x, filters: 8 * width, repeat: 3}
  - global_avgpool
  - dense: classes

expect: {output: 1000, params: 44549160, macs: 7801405440}
