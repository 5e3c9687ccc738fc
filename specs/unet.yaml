name: unet
description: Ronneberger et al. 2015, figure 1, unpadded as in the paper
input: 572x572x1
vars: {width: 64, classes: 2}

blocks:
  double_conv:
    args: {filters: required}
    layers:
      - conv: {filters: filters, kernel: 3, activation: relu, repeat: 2}

  down:
    layers:
      - maxpool: 2
      - double_conv: 2 * channels

  up:
    inputs: [x, skip]
    layers:
      - conv_transpose: {name: grown, filters: channels // 2, kernel: 2, stride: 2}
      - crop: {from: skip, like: grown}
      - concat: [prev, grown]
      - double_conv: channels // 2

layers:
  - double_conv: {name: top, filters: width}
  - down: {name: down1}
  - down: {name: down2}
  - down: {name: down3}
  - down: {name: bottom}
  - up: {name: up3, from: [prev, down3]}
  - up: {name: up2, from: [prev, down2]}
  - up: {name: up1, from: [prev, down1]}
  - up: {name: up0, from: [prev, top]}
  - conv: {name: classify, filters: classes, kernel: 1}

expect: {output: 388x388x2, params: 31030658, macs: 150428424448}
