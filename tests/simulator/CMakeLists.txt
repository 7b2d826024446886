# A stand-in for NVIDIA's driver, which interprets PTX. LD_LIBRARY_PATH selects it.
file(GLOB simulator_sources CONFIGURE_DEPENDS *.cpp)
add_library(simulator SHARED ${simulator_sources})
target_include_directories(simulator SYSTEM PRIVATE ${RECURC_CUDA_INCLUDE_DIR})
target_compile_options(simulator PRIVATE -O2 -march=x86-64-v3 -ffp-contract=off)
set_target_properties(simulator PROPERTIES OUTPUT_NAME cuda SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/simulator)
