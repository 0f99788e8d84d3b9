# The development environment. `make test` creates it in .conda/.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - detectron2=0.6=cpu*
  - pytorch=2.10=cpu*
  - torchvision=*=cpu*
  - setuptools<82  # detectron2.model_zoo imports pkg_resources
  - graphviz  # draws the picture of `d2trace inspect`
  - pip
