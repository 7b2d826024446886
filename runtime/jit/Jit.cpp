#include "runtime/jit/Jit.h"

#include "lowering/Compiler.h"
#include "runtime/Embedded.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/MemoryBuffer.h"

namespace recurc::runtime {
namespace {

Interface withGradients(const Interface &forward) {
  auto gradientOf = [](TensorDecl tensor) {
    tensor.name.insert(0, kGradientPrefix);
    tensor.optional = true;
    return tensor;
  };
  Interface backward = forward;
  backward.outputs.clear();
  for (const TensorDecl &output : forward.outputs)
    backward.inputs.push_back(gradientOf(output));
  for (const TensorDecl &input : forward.inputs) {
    backward.outputs.push_back(gradientOf(input));
    backward.outputs.back().like = input.name;
  }
  return backward;
}

} // namespace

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
  std::optional<Interface> interface = recurc::describe(Source{name, text});
  return std::make_shared<Spec>(Spec{
      name, text, interface, interface ? std::optional(withGradients(*interface)) : std::nullopt});
}

const Interface &Spec::interfaceFor(const Config &config) const {
  if (!interface)
    throw Error(Error::Kind::Unsupported, name +
                                              " is below the chunk level, so it can only be "
                                              "compiled further; run the spec that it came from");
  return config.compile.backward ? *backwardInterface : *interface;
}

Binary compileSpec(const Spec &spec, const Signature &signature, const CompileOptions &options,
                   recurc_level level) {
  Compiled compiled =
      compile({spec.name, spec.text}, signature, options, static_cast<Level>(level));
  return {std::move(compiled.plan), std::move(compiled.output)};
}

Binary compileProbe(const std::string &target) {
  Compiled compiled = compileMatrixProbe(target);
  return {std::move(compiled.plan), std::move(compiled.output)};
}

std::string targetOfChip(int major, int minor) { return cudaTargetFor(major, minor); }

std::string hostFeatures() { return hostDescription(); }

std::map<std::string, HostFunction> linkHostCode(const Binary &binary) {
  auto code = std::make_shared<HostCode>(binary.code);
  std::map<std::string, HostFunction> functions;
  for (const Step &step : binary.plan.steps)
    for (const Variant &variant : step.variants)
      functions[variant.kernel.name] = [code, function = code->lookup(variant.kernel.name)](
                                           auto... arguments) { function(arguments...); };
  return functions;
}

} // namespace recurc::runtime
