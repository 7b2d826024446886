cmake_minimum_required(VERSION 3.25)
project(recurc VERSION 0.1.0 LANGUAGES NONE)

set(RECURC_PREBUILT "" CACHE PATH "recurc and its binding, installed, for a wheel that compiles nothing")
if(RECURC_PREBUILT)
  if(NOT EXISTS ${RECURC_PREBUILT}/_native.abi3.so)
    message(FATAL_ERROR "${RECURC_PREBUILT} has no Python binding. ./dev wheel puts one in build/stage.")
  endif()
  install(DIRECTORY ${RECURC_PREBUILT}/ DESTINATION . USE_SOURCE_PERMISSIONS)
  return()
endif()

# This comes first because the compiler is one of the packages.
if(SKBUILD)
  include(tools/cmake/CheckPackages.cmake)
endif()
enable_language(C CXX)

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
option(RECURC_BUILD_PYTHON "Build the Python binding" OFF)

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

# The JSON header, with the parts of the standard library that it includes, takes longer to compile
# than most of our files. A target that links this precompiles it once.
add_library(recurc-precompiled-json INTERFACE)
target_link_libraries(recurc-precompiled-json INTERFACE nlohmann_json::nlohmann_json)
target_precompile_headers(recurc-precompiled-json INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:<nlohmann/json.hpp$<ANGLE-R>>")

include(tools/cmake/SelfContained.cmake)
add_subdirectory(dialect)
add_subdirectory(lowering)
add_subdirectory(runtime)
add_subdirectory(tools)
if(RECURC_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(RECURC_BUILD_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
