cmake_minimum_required(VERSION 3.18)
project(detect CXX)

find_path(ORT_INCLUDE onnxruntime_cxx_api.h REQUIRED
          PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ORT_LIBRARY onnxruntime REQUIRED)
find_path(STB_INCLUDE stb_image.h REQUIRED PATH_SUFFIXES stb)

add_executable(detect detect.cpp)
target_compile_features(detect PRIVATE cxx_std_17)
target_include_directories(detect PRIVATE ${ORT_INCLUDE} ${STB_INCLUDE})
target_link_libraries(detect PRIVATE ${ORT_LIBRARY})
