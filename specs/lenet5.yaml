name: lenet5
description: LeCun et al. 1998, as textbooks give it, fully connected throughout
input: 32x32x1
vars: {classes: 10}

layers:
  - conv: {filters: 6, kernel: 5, activation: tanh}
  - avgpool: 2
  - conv: {filters: 16, kernel: 5, activation: tanh}
  - avgpool: 2
  - flatten
  - dense: {units: 120, activation: tanh}
  - dense: {units: 84, activation: tanh}
  - dense: classes

expect: {output: 10, params: 61706, macs: 416520}
