#include "runtime/Spec.h"

#include "runtime/Bundle.h"
#include "runtime/Embedded.h"
#include "runtime/jit/Jit.h"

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
  std::string names;
  for (const Builtin &builtin : kBuiltins) {
    if (builtin.name == nameOrPath)
      return parse(nameOrPath + ".mlir", std::string(builtin.source));
    names.append(names.empty() ? ", or one of: " : ", ").append(builtin.name);
  }
  auto file = llvm::MemoryBuffer::getFile(nameOrPath);
  if (!file)
    throw Error(Error::Kind::Io, "cannot read the spec '" + nameOrPath + "' (" +
                                     file.getError().message() + "); give a path" + names);
  return parse(nameOrPath, (*file)->getBuffer().str());
}

std::shared_ptr<const Spec> Spec::parse(const std::string &name, const std::string &text) {
  auto spec = std::make_shared<Spec>(Spec{name});
  if (isBundle(text)) {
    readBundle(text, *spec);
  } else {
    spec->text = text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0);
    spec->interface = describeSource(name, spec->text);
  }
  if (spec->interface)
    spec->backwardInterface = withGradients(*spec->interface);
  return spec;
}

const Interface &Spec::interfaceFor(const Config &config) const {
  if (!interface)
    throw Error(Error::Kind::Unsupported, name +
                                              " is below the chunk level, so it can only be "
                                              "compiled further; run the spec that it came from");
  return config.compile.backward ? *backwardInterface : *interface;
}

} // namespace recurc::runtime
