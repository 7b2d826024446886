# What the compiler and the runtime tell each other. It uses neither LLVM nor MLIR.
file(GLOB contract_sources CONFIGURE_DEPENDS contract/*.cpp)
add_library(recurc-contract STATIC ${contract_sources})
target_include_directories(recurc-contract SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})
target_link_libraries(recurc-contract PUBLIC nlohmann_json::nlohmann_json PRIVATE LLVMSupport)

add_custom_target(recurc-tablegen)
foreach(name Rec Chunk Plan Tile)
  string(TOLOWER ${name} dialect)
  set(source ${dialect}/${name}Ops.td)
  set(stem dialect/${dialect}/${name})
  foreach(part "h;decls" "cpp;defs")
    list(GET part 0 extension)
    list(GET part 1 kind)
    recurc_tablegen(recurc-tablegen ${source} ${stem}Dialect.${extension}.inc
                    -gen-dialect-${kind} -dialect=${dialect})
    recurc_tablegen(recurc-tablegen ${source} ${stem}Enums.${extension}.inc -gen-enum-${kind})
    recurc_tablegen(recurc-tablegen ${source} ${stem}Attrs.${extension}.inc
                    -gen-attrdef-${kind} -attrdefs-dialect=${dialect})
    recurc_tablegen(recurc-tablegen ${source} ${stem}Types.${extension}.inc
                    -gen-typedef-${kind} -typedefs-dialect=${dialect})
    recurc_tablegen(recurc-tablegen ${source} ${stem}Ops.${extension}.inc -gen-op-${kind})
  endforeach()
  recurc_tablegen(recurc-tablegen ${source} docs/${dialect}.md -gen-dialect-doc -dialect=${dialect})
endforeach()

set(references ${PROJECT_BINARY_DIR}/generated/docs/rec.md ${PROJECT_BINARY_DIR}/generated/docs/chunk.md)
add_custom_target(update-docs DEPENDS recurc-tablegen
  COMMAND ${CMAKE_COMMAND} -E cat ${references} > ${PROJECT_SOURCE_DIR}/docs/ops.md)

file(GLOB dialect_sources CONFIGURE_DEPENDS rec/*.cpp chunk/*.cpp plan/*.cpp tile/*.cpp)
add_library(recurc-dialect STATIC ${dialect_sources})
add_dependencies(recurc-dialect recurc-tablegen)
target_include_directories(recurc-dialect SYSTEM PUBLIC ${MLIR_INCLUDE_DIRS} ${LLVM_INCLUDE_DIRS})
target_precompile_headers(recurc-dialect PRIVATE Upstream.h)
target_link_libraries(recurc-dialect PUBLIC recurc-contract
  MLIRIR MLIRArithDialect MLIRMathDialect MLIRSCFDialect MLIRGPUDialect MLIRLLVMDialect
  MLIRSideEffectInterfaces)
