find_path(RECURC_CUDA_INCLUDE_DIR cuda.h REQUIRED
  HINTS $ENV{CUDA_HOME}/include /usr/local/cuda/include PATH_SUFFIXES nvidia/cu13/include
  DOC "The folder with cuda.h")

set(vulkan_search RECURC_VULKAN_INCLUDE_DIR vk_mem_alloc.h
  HINTS ${PROJECT_BINARY_DIR}/vulkan/usr/include $ENV{VULKAN_SDK}/include PATH_SUFFIXES vma
  DOC "The folder with vk_mem_alloc.h, and with vulkan/ of 1.3.255 or later unless the system has it")
find_path(${vulkan_search})
if(NOT RECURC_VULKAN_INCLUDE_DIR)
  execute_process(COMMAND ${PROJECT_SOURCE_DIR}/tools/fetch-vulkan-headers ${PROJECT_BINARY_DIR}/vulkan)
  find_path(${vulkan_search})
endif()
if(NOT RECURC_VULKAN_INCLUDE_DIR)
  message(FATAL_ERROR "Vulkan's headers were neither found nor fetched from Debian's mirror. Install "
    "libvulkan-dev (1.3.255 or later) and libvulkan-memory-allocator-dev, or set VULKAN_SDK.")
endif()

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

# Both libraries share every folder but jit/ and aot/, which are alternatives.
file(GLOB common_sources CONFIGURE_DEPENDS
  api/*.cpp call/*.cpp cpu/*.cpp cuda/*.cpp device/*.cpp launch/*.cpp spec/*.cpp vulkan/*.cpp)
add_library(recurc-common OBJECT ${common_sources})
target_include_directories(recurc-common PUBLIC include)
target_include_directories(recurc-common SYSTEM PUBLIC ${LLVM_INCLUDE_DIRS}
  PRIVATE ${RECURC_CUDA_INCLUDE_DIR} ${RECURC_VULKAN_INCLUDE_DIR})
target_link_libraries(recurc-common PUBLIC
  recurc-contract LLVMSupport LLVMTargetParser Threads::Threads ${CMAKE_DL_LIBS}
  PRIVATE recurc-precompiled-json)

file(GLOB jit_sources CONFIGURE_DEPENDS jit/*.cpp)
add_library(recurc-embedded STATIC ${embedded})
add_library(recurc SHARED ${jit_sources})
target_link_libraries(recurc PRIVATE recurc-embedded recurc-lowering recurc-precompiled-json)
add_library(recurc::recurc ALIAS recurc)

# The same API for bundles alone.
add_library(recurc-runtime SHARED aot/WithoutCompiler.cpp)
target_compile_definitions(recurc-runtime PRIVATE RECURC_VERSION="${PROJECT_VERSION}")
set_target_properties(recurc-runtime PROPERTIES EXPORT_NAME runtime)
target_link_options(recurc-runtime PRIVATE LINKER:--strip-all)

foreach(library recurc recurc-runtime)
  target_include_directories(${library} PUBLIC
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
  target_link_libraries(${library} PRIVATE recurc-common)
  # Only the C API is visible, so the library can share a process with any other LLVM.
  recurc_link_self_contained(${library} api/exports.map)
  target_link_options(${library} PRIVATE LINKER:-z,defs,-z,nodelete)
endforeach()

include(CMakePackageConfigHelpers)
write_basic_package_version_file(recurcConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS recurc recurc-runtime EXPORT recurc DESTINATION lib)
install(DIRECTORY include/recurc DESTINATION include)
install(EXPORT recurc FILE recurcConfig.cmake NAMESPACE recurc:: DESTINATION lib/cmake/recurc)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/recurcConfigVersion.cmake DESTINATION lib/cmake/recurc)

# For the programs that compile the runtime again, under a sanitizer.
add_library(recurc-sources INTERFACE)
target_sources(recurc-sources INTERFACE ${common_sources} ${jit_sources})
target_include_directories(recurc-sources INTERFACE include)
target_include_directories(recurc-sources SYSTEM INTERFACE
  ${RECURC_CUDA_INCLUDE_DIR} ${RECURC_VULKAN_INCLUDE_DIR})
target_link_libraries(recurc-sources INTERFACE
  recurc-embedded recurc-lowering recurc-precompiled-json ${CMAKE_DL_LIBS})
