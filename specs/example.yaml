# A small residual network that shows most of what a spec can do.
# Start your own with: convcalc show example > mine.yaml
name: example
description: A small commented spec to start from
input: 32x32x3  # height x width x channels

vars:  # change one with --set width=32
  width: 16
  classes: 10

blocks:
  residual:
    args: {kernel: 3}  # a default; write `required` for none
    layers:
      # `channels` is the number of channels that come in.
      - conv: {filters: channels, kernel: kernel, padding: same, bias: false}
      - batchnorm
      - add: {from: [prev, input]}  # `input` is this block's input
      - relu

layers:
  - conv: {name: stem, filters: width, kernel: 3, padding: 1, activation: relu}
  - residual: {repeat: 3}
  - maxpool: 2  # a bare value sets the main option, here the kernel
  - conv: {filters: 2 * width, kernel: 3, padding: same, activation: relu}
  - global_avgpool
  - dense: classes

# `convcalc check` enforces these.
expect: {output: 10}
budget: {params: 50K, memory: 256KiB}
