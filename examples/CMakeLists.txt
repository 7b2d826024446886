add_executable(run_spec run_spec.cpp)
target_link_libraries(run_spec PRIVATE recurc)

set(spec ${CMAKE_CURRENT_SOURCE_DIR}/gated_retention.mlir)
add_test(NAME example.program COMMAND run_spec ${spec})
add_test(NAME example.spec COMMAND recurc-cli check ${spec} --form chunked)
set_tests_properties(example.program example.spec PROPERTIES
  ENVIRONMENT RECURC_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache)

# Unlike recurc, an application links the loader.
find_library(RECURC_VULKAN_LOADER NAMES vulkan libvulkan.so.1 REQUIRED)
add_library(vulkan-application INTERFACE)
target_include_directories(vulkan-application SYSTEM INTERFACE ${RECURC_VULKAN_INCLUDE_DIR})
target_link_libraries(vulkan-application INTERFACE recurc ${RECURC_VULKAN_LOADER})
add_executable(vulkan_record vulkan_record.cpp)
target_link_libraries(vulkan_record PRIVATE vulkan-application)
add_test(NAME example.vulkan COMMAND vulkan_record)
set_tests_properties(example.vulkan PROPERTIES FAIL_REGULAR_EXPRESSION Validation ENVIRONMENT
  "RECURC_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache;VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation")

# The tests build this against the installed package. Here it only gets linted.
add_executable(run_bundle bundle/run_bundle.c)
target_link_libraries(run_bundle PRIVATE recurc-runtime)
