# The command line uses recurc through its public API alone.
find_package(CLI11 REQUIRED)
file(GLOB cli_sources CONFIGURE_DEPENDS *.cpp)
add_executable(recurc-cli ${cli_sources})
set_target_properties(recurc-cli PROPERTIES OUTPUT_NAME recurc
  BUILD_RPATH_USE_ORIGIN ON INSTALL_RPATH $ORIGIN/../lib)
target_include_directories(recurc-cli SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})
target_link_libraries(recurc-cli PRIVATE recurc CLI11::CLI11 recurc-precompiled-json LLVMSupport)
recurc_link_self_contained(recurc-cli)
install(TARGETS recurc-cli)
