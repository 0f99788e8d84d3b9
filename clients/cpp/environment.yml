# What the client is built with.
channels:
  - conda-forge
dependencies:
  - onnxruntime-cpp=*=*cpu
  - libopencv=*=headless*
  - cmake
  - make
  - cxx-compiler
