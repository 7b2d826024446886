#include "runtime/jit/Jit.h"

#include "lowering/Compiler.h"
#include "runtime/Embedded.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/MemoryBuffer.h"

namespace recurc::runtime {

std::shared_ptr<const Spec> Spec::load(const std::string &nameOrPath) {
  std::vector<std::string> names;
  for (const Builtin &builtin : kBuiltins) {
    if (builtin.name == nameOrPath)
      return parse(nameOrPath + ".mlir", std::string(builtin.source));
    names.emplace_back(builtin.name);
  }
  auto file = llvm::MemoryBuffer::getFile(nameOrPath);
  if (!file)
    throw Error(Error::Kind::Io, "cannot read the spec '" + nameOrPath + "' (" +
                                     file.getError().message() +
                                     "); give a path, or one of: " + llvm::join(names, ", "));
  return parse(nameOrPath, (*file)->getBuffer().str());
}

std::shared_ptr<const Spec> Spec::parse(const std::string &name, const std::string &text) {
  return std::make_shared<Spec>(Spec{name, text, recurc::describe(Source{name, text})});
}

const Interface &Spec::requireInterface() const {
  if (!interface)
    throw Error(Error::Kind::Unsupported, name +
                                              " is below the chunk level, so it can only be "
                                              "compiled further; run the spec that it came from");
  return *interface;
}

Binary compileSpec(const Spec &spec, const Signature &signature, const CompileOptions &options,
                   recurc_level level) {
  Compiled compiled =
      compile({spec.name, spec.text}, signature, options, static_cast<Level>(level));
  return {std::move(compiled.plan), std::move(compiled.output)};
}

std::string targetOfChip(int major, int minor) { return cudaTargetFor(major, minor); }

std::string hostFeatures() { return hostDescription(); }

std::map<std::string, HostFunction> linkHostCode(const Binary &binary) {
  auto code = std::make_shared<HostCode>(binary.code);
  std::map<std::string, HostFunction> functions;
  for (const Variant &variant : binary.plan.variants)
    for (const Kernel &kernel : variant.kernels)
      functions[kernel.name] = [code, function = code->lookup(kernel.name)](auto... arguments) {
        function(arguments...);
      };
  return functions;
}

} // namespace recurc::runtime
