add_executable(run_spec run_spec.cpp)
target_link_libraries(run_spec PRIVATE recurc)

set(spec ${CMAKE_CURRENT_SOURCE_DIR}/gated_retention.mlir)
add_test(NAME example.program COMMAND run_spec ${spec})
add_test(NAME example.spec COMMAND recurc-cli check ${spec} --form chunked)
set_tests_properties(example.program example.spec PROPERTIES
  ENVIRONMENT RECURC_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache)
