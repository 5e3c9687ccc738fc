name: vgg19
description: Simonyan and Zisserman 2014, as torchvision builds it
input: 224x224x3
vars: {classes: 1000}

layers:
  - conv: {filters: 64, kernel: 3, padding: 1, activation: relu, repeat: 2}
  - maxpool: 2
  - conv: {filters: 128, kernel: 3, padding: 1, activation: relu, repeat: 2}
  - maxpool: 2
  - conv: {filters: 256, kernel: 3, padding: 1, activation: relu, repeat: 4}
  - maxpool: 2
  - conv: {filters: 512, kernel: 3, padding: 1, activation: relu, repeat: 4}
  - maxpool: 2
  - conv: {filters: 512, kernel: 3, padding: 1, activation: relu, repeat: 4}
  - maxpool: 2
  - adaptive_avgpool: 7
  - flatten
  - dense: {units: 4096, activation: relu}
  - dropout: 0.5
  - dense: {units: 4096, activation: relu}
  - dropout: 0.5
  - dense: classes

expect: {output: 1000, params: 143667240, macs: 19632062464}
