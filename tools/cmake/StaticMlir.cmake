# Finds MLIR 22 and makes its targets link statically, so that librecurc needs no system LLVM.
find_package(MLIR 22.1 REQUIRED CONFIG HINTS /usr/lib/llvm-22/lib/cmake/mlir)

# As packaged, each static MLIR library depends on the shared libLLVM or libMLIR.
foreach(target IN LISTS MLIR_EXPORTED_TARGETS)
  get_target_property(dependencies ${target} INTERFACE_LINK_LIBRARIES)
  if(dependencies)
    list(REMOVE_ITEM dependencies LLVM MLIR)
    set_target_properties(${target} PROPERTIES INTERFACE_LINK_LIBRARIES "${dependencies}")
  endif()
endforeach()
set_target_properties(LLVMSupport PROPERTIES
  INTERFACE_LINK_LIBRARIES "m;LLVMDemangle;-l:libz.a;-l:libzstd.a")
llvm_map_components_to_libnames(RECURC_LLVM_LIBRARIES
  Passes IRReader Linker FrontendOpenMP NVPTXCodeGen NVPTXDesc NVPTXInfo native)

# recurc_tablegen(<target> <file.td> <output> <mlir-tblgen flags>...) writes generated/<output>.
function(recurc_tablegen target source output)
  set(path ${PROJECT_BINARY_DIR}/generated/${output})
  get_filename_component(folder ${path} DIRECTORY)
  file(MAKE_DIRECTORY ${folder})
  list(TRANSFORM MLIR_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE includes)
  add_custom_command(OUTPUT ${path}
    COMMAND ${LLVM_TOOLS_BINARY_DIR}/mlir-tblgen ${ARGN} ${includes} -I${PROJECT_SOURCE_DIR}
            ${CMAKE_CURRENT_SOURCE_DIR}/${source} --write-if-changed -o ${path} -d ${path}.d
    DEPENDS ${source} DEPFILE ${path}.d VERBATIM)
  target_sources(${target} PRIVATE ${path})
endfunction()
