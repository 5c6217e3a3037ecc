# The root environment.yml, less the package itself, which postBuild installs.
name: gradclinic
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch-cpu=2.13
  - numpy
  - matplotlib-base
  - jupyterlab>=4
  - ipywidgets>=8
  - graphviz
  - python-graphviz
  - setuptools
  - psutil
  - pip
  - pip:
      - torchviz
