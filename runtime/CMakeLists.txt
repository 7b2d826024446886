find_path(RECURC_CUDA_INCLUDE_DIR cuda.h REQUIRED
  HINTS $ENV{CUDA_HOME}/include /usr/local/cuda/include DOC "The folder with cuda.h")

find_path(RECURC_VULKAN_INCLUDE_DIR vk_mem_alloc.h REQUIRED
  HINTS ${PROJECT_BINARY_DIR}/vulkan/usr/include $ENV{VULKAN_SDK}/include PATH_SUFFIXES vma
  DOC "The folder with vk_mem_alloc.h, and with vulkan/ of 1.3.255 or later unless the system has it")

# The built-in specs, and a digest of the compiler that keeps one build's cache from another's.
file(GLOB specs CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/specs/*)
file(GLOB_RECURSE compiler_sources CONFIGURE_DEPENDS
  ${PROJECT_SOURCE_DIR}/dialect/* ${PROJECT_SOURCE_DIR}/lowering/*)
set(embedded ${PROJECT_BINARY_DIR}/generated/runtime/Embedded.cpp)
add_custom_command(OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUTPUT=${embedded}
          -DVERSION=${PROJECT_VERSION} -DLLVM_VERSION=${LLVM_PACKAGE_VERSION}
          -P ${PROJECT_SOURCE_DIR}/tools/cmake/Embed.cmake
  DEPENDS ${specs} ${compiler_sources} ${PROJECT_SOURCE_DIR}/tools/cmake/Embed.cmake VERBATIM)

file(GLOB_RECURSE runtime_sources CONFIGURE_DEPENDS *.cpp)
add_library(recurc SHARED ${runtime_sources} ${embedded})
target_include_directories(recurc PUBLIC include)
target_include_directories(recurc SYSTEM PRIVATE ${RECURC_CUDA_INCLUDE_DIR} ${RECURC_VULKAN_INCLUDE_DIR})
target_link_libraries(recurc PRIVATE recurc-lowering Threads::Threads ${CMAKE_DL_LIBS})
# Only the C API is visible, so the library can share a process with any other LLVM.
target_link_options(recurc PRIVATE -static-libstdc++ -static-libgcc
  LINKER:--icf=all,-z,defs,-z,nodelete,--exclude-libs,ALL,--as-needed
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
install(TARGETS recurc)
install(DIRECTORY include/recurc TYPE INCLUDE)
