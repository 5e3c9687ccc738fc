name: dcgan_generator
description: Radford et al. 2015, as PyTorch's tutorial builds it
input: 1x1x100
vars: {width: 64, colours: 3}

blocks:
  up:
    args: {filters: channels // 2, stride: 2, padding: 1}
    layers:
      - conv_transpose: {filters: filters, kernel: 4, stride: stride, padding: padding, bias: false}
      - batchnorm: {activation: relu}

layers:
  - up: {name: project, filters: 8 * width, stride: 1, padding: 0}
  - up: {repeat: 3}
  - conv_transpose: {name: image, filters: colours, kernel: 4, stride: 2, padding: 1, bias: false,
                     activation: tanh}

expect: {output: 64x64x3, params: 3576704, macs: 104628224}
