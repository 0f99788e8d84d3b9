# What the client is built with.
channels:
  - conda-forge
dependencies:
  - onnxruntime-cpp=*=*cpu
  - stb
  - cmake
  - make
  - cxx-compiler
