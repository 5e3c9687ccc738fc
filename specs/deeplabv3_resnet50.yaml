name: deeplabv3_resnet50
description: Chen et al. 2017, as torchvision builds it, without the auxiliary head
input: 520x520x3
vars: {classes: 21}

blocks:
  conv_bn: {network: resnet50, block: conv_bn}
  bottleneck: {network: resnet50, block: bottleneck}

  aspp:
    args: {filters: 256}
    layers:
      - conv_bn: {name: point, filters: filters, kernel: 1}
      - conv_bn: {name: near, from: input, filters: filters, kernel: 3, dilation: 12}
      - conv_bn: {name: middle, from: input, filters: filters, kernel: 3, dilation: 24}
      - conv_bn: {name: far, from: input, filters: filters, kernel: 3, dilation: 36}
      - global_avgpool: {from: input, keepdims: true}
      - conv_bn: {name: pooled, filters: filters, kernel: 1}
      - upsample: {like: input, mode: bilinear}
      - concat: [point, near, middle, far, prev]
      - conv_bn: {name: project, filters: filters, kernel: 1}
      - dropout: 0.5

layers:
  - conv_bn: {name: conv1, filters: 64, kernel: 7, stride: 2}
  - maxpool: {kernel: 3, stride: 2, padding: 1}
  - bottleneck: {name: conv2_x, filters: 64, repeat: 3, stride: 1}
  - bottleneck: {name: conv3_x, filters: 128, repeat: 4}
  # Dilation takes the place of the last two strides.
  - bottleneck: {name: conv4_x, filters: 256, repeat: 6, stride: 1, dilation: 2 if index > 0 else 1}
  - bottleneck: {name: conv5_x, filters: 512, repeat: 3, stride: 1, dilation: 4 if index > 0 else 2}
  - aspp: {name: aspp}
  - conv_bn: {name: head, filters: 256, kernel: 3}
  - conv: {name: classify, filters: classes, kernel: 1}
  - upsample: {like: input, mode: bilinear}

expect: {output: 520x520x21, params: 39638869, macs: 168731205888}
