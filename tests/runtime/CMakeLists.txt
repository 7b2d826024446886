find_package(GTest REQUIRED)
include(GoogleTest)

add_executable(runtime-tests ApiTest.cpp CacheTest.cpp HeaderInC.c VulkanTest.cpp)
target_link_libraries(runtime-tests PRIVATE vulkan-application GTest::gmock_main recurc-precompiled-json)
set_target_properties(runtime-tests PROPERTIES BUILD_RPATH_USE_ORIGIN ON)
gtest_discover_tests(runtime-tests DISCOVERY_MODE PRE_TEST)

add_executable(runtime-tests-tsan EXCLUDE_FROM_ALL ApiTest.cpp CacheTest.cpp HeaderInC.c)
target_compile_options(runtime-tests-tsan PRIVATE -fsanitize=thread -O1 -gline-tables-only)
target_link_options(runtime-tests-tsan PRIVATE -fsanitize=thread)
target_link_libraries(runtime-tests-tsan PRIVATE recurc-sources GTest::gmock_main)
set_target_properties(runtime-tests-tsan PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
