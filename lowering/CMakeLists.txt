# Each folder declares its passes in a Passes.td. The folder gpu, say, gets registerGpuPasses().
add_custom_target(recurc-pass-tablegen)
file(GLOB_RECURSE pass_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} Passes.td)
foreach(source IN LISTS pass_files)
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME group)
  string(SUBSTRING ${group} 0 1 initial)
  string(SUBSTRING ${group} 1 -1 rest)
  string(TOUPPER ${initial} initial)
  recurc_tablegen(recurc-pass-tablegen ${source} lowering/${folder}/Passes.h.inc
                  -gen-pass-decls -name=${initial}${rest})
endforeach()

file(GLOB_RECURSE lowering_sources CONFIGURE_DEPENDS *.cpp)
add_library(recurc-lowering STATIC ${lowering_sources})
add_dependencies(recurc-lowering recurc-pass-tablegen)
target_precompile_headers(recurc-lowering PRIVATE support/Precompiled.h)
target_link_libraries(recurc-lowering PUBLIC recurc-dialect
  MLIRParser MLIRPass MLIRTransforms MLIRFuncDialect MLIRGPUDialect MLIRNVVMDialect
  MLIRMathTransforms MLIRMathToLibm MLIRConvertToLLVMPass MLIRVectorTransforms
  MLIRArithToLLVM MLIRControlFlowToLLVM MLIRFuncToLLVM MLIRIndexToLLVM MLIRMathToLLVM
  MLIRMemRefToLLVM MLIRUBToLLVM MLIRVectorToLLVM MLIRVectorToLLVMPass MLIRSCFToControlFlow
  MLIRGPUToNVVMTransforms MLIRNVVMToLLVM MLIRReconcileUnrealizedCasts
  MLIRArithToSPIRV MLIRMathToSPIRV MLIRSCFToSPIRV MLIRSPIRVSerialization
  MLIRTargetLLVMIRExport MLIRBuiltinToLLVMIRTranslation MLIRGPUToLLVMIRTranslation
  MLIRLLVMToLLVMIRTranslation MLIRNVVMToLLVMIRTranslation
  ${RECURC_LLVM_LIBRARIES})
