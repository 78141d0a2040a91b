- id: gradlint
  name: gradlint
  description: Find lost gradients in PyTorch scripts, notebooks and their launch files
  entry: gradlint check --force-exclude
  language: python
  files: '(\.(py|ipynb|sh|bash|slurm|sbatch|json|ya?ml)|(^|/)(Makefile|\.?gradlint\.toml))$'
  require_serial: true
