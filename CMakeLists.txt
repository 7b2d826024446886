cmake_minimum_required(VERSION 3.25)
project(recurc VERSION 0.1.0 LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
option(RECURC_BUILD_TESTS "Build the tests and the examples" ON)

set(RECURC_PREBUILT "" CACHE PATH "An installed recurc, for a wheel that builds only its binding")

if(RECURC_PREBUILT)
  find_package(recurc ${PROJECT_VERSION} EXACT REQUIRED PATHS ${RECURC_PREBUILT} NO_DEFAULT_PATH)
  install(DIRECTORY ${RECURC_PREBUILT}/ DESTINATION . USE_SOURCE_PERMISSIONS)
  add_subdirectory(python)
  return()
endif()

find_package(nlohmann_json 3.11 REQUIRED)
find_package(Threads REQUIRED)
include(tools/cmake/StaticMlir.cmake)

include_directories(${PROJECT_SOURCE_DIR})
include_directories(SYSTEM ${PROJECT_BINARY_DIR}/generated)
add_compile_options(-Wall -Wextra -Wno-unused-parameter -Wno-missing-field-initializers
                    -ffunction-sections -fdata-sections)
add_link_options(-fuse-ld=lld -B${LLVM_TOOLS_BINARY_DIR} LINKER:--gc-sections)

option(RECURC_FUZZ "Instrument everything for libFuzzer, ASan and UBSan" OFF)
if(RECURC_FUZZ)
  # LLVM's classes have no type information for the check of vptr.
  add_compile_options(-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize=vptr
                      -fno-sanitize-recover=all -gline-tables-only)
endif()

add_subdirectory(dialect)
add_subdirectory(lowering)
add_subdirectory(runtime)
add_subdirectory(tools)
if(SKBUILD)
  add_subdirectory(python)
endif()
if(RECURC_BUILD_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
