# Both always run: pre-commit counts a hook that it skips as passed, whatever its args name.
- id: convcalc
  name: convcalc check
  description: Check that network specs fit together and keep to their expect and budget.
  entry: convcalc check --allow-empty
  language: python
  files: (^|/)specs/.*\.ya?ml$
  always_run: true
  require_serial: true
  verbose: true
- id: convcalc-torch
  name: convcalc check (PyTorch)
  description: Check the model that --torch names in args, in the environment that has its packages.
  entry: convcalc check
  language: system
  always_run: true
  pass_filenames: false
