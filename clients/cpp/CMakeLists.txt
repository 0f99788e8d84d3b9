cmake_minimum_required(VERSION 3.18)
project(detect CXX)

find_path(ORT_INCLUDE onnxruntime_cxx_api.h REQUIRED
          PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ORT_LIBRARY onnxruntime REQUIRED)
find_package(OpenCV REQUIRED COMPONENTS core imgcodecs imgproc)

add_executable(detect detect.cpp)
target_compile_features(detect PRIVATE cxx_std_17)
target_include_directories(detect PRIVATE ${ORT_INCLUDE})
target_link_libraries(detect PRIVATE ${ORT_LIBRARY} ${OpenCV_LIBS})
