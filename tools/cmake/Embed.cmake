# Writes the definitions that runtime/spec/Embedded.h declares.
file(GLOB specs ${ROOT}/specs/*.mlir)
foreach(spec IN LISTS specs)
  get_filename_component(name ${spec} NAME_WE)
  file(READ ${spec} source)
  file(READ ${ROOT}/specs/${name}.json cases)
  string(APPEND entries "  {\"${name}\", R\"recurc(${source})recurc\", R\"recurc(${cases})recurc\"},\n")
endforeach()

file(GLOB_RECURSE sources ${ROOT}/dialect/* ${ROOT}/lowering/*)
set(digest ${LLVM_VERSION})
foreach(source IN LISTS sources)
  file(SHA256 ${source} part)
  string(SHA256 digest "${digest}${part}")
endforeach()

file(WRITE ${OUTPUT} "#include \"runtime/spec/Embedded.h\"
const char *const recurc::runtime::kVersion = \"${VERSION}\";
const char *const recurc::runtime::kCompilerDigest = \"${digest}\";
static constexpr recurc::runtime::Builtin kEntries[] = {\n${entries}};
const std::span<const recurc::runtime::Builtin> recurc::runtime::kBuiltins = kEntries;
")
