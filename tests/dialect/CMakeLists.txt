find_package(GTest REQUIRED)
include(GoogleTest)

add_executable(dialect-tests LayoutTest.cpp)
target_link_libraries(dialect-tests PRIVATE recurc-dialect MLIRAsmParser GTest::gtest_main)
gtest_discover_tests(dialect-tests DISCOVERY_MODE PRE_TEST)
