# The C++ host of kernel-lens: the header library kernel_lens::host, and the command run_model.
#
#   cmake -S deploy/onnx/cpp -B build -DCMAKE_BUILD_TYPE=Release -DCMAKE_PREFIX_PATH=/path/to/onnxruntime
#   cmake --build build
#
# Each of the five paths below can also be given directly, as in -DCUDA_DRIVER_INCLUDE_DIR=/opt/cuda/include.
cmake_minimum_required(VERSION 3.18)
project(kernel_lens_host LANGUAGES CXX)

find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ONNXRUNTIME_LIBRARY NAMES onnxruntime libonnxruntime.so.1 REQUIRED)
find_path(NLOHMANN_JSON_INCLUDE_DIR nlohmann/json.hpp REQUIRED)
find_path(CUDA_DRIVER_INCLUDE_DIR cuda.h PATHS "$ENV{CUDA_HOME}/include" /usr/local/cuda/include REQUIRED)
find_library(CUDA_DRIVER_LIBRARY NAMES libcuda.so.1 cuda
  PATHS "$ENV{CUDA_HOME}/lib64/stubs" /usr/local/cuda/lib64/stubs REQUIRED)
find_package(Threads REQUIRED)

add_library(kernel_lens_host INTERFACE)
add_library(kernel_lens::host ALIAS kernel_lens_host)
target_compile_features(kernel_lens_host INTERFACE cxx_std_17)
target_include_directories(kernel_lens_host INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
target_include_directories(kernel_lens_host SYSTEM INTERFACE
  "${ONNXRUNTIME_INCLUDE_DIR}" "${NLOHMANN_JSON_INCLUDE_DIR}" "${CUDA_DRIVER_INCLUDE_DIR}")
target_link_libraries(kernel_lens_host INTERFACE
  "${CUDA_DRIVER_LIBRARY}" "${ONNXRUNTIME_LIBRARY}" Threads::Threads ${CMAKE_DL_LIBS})

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  add_executable(run_model run_model.cc)
  target_link_libraries(run_model PRIVATE kernel_lens::host)
endif()
