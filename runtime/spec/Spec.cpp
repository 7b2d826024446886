#include "runtime/spec/Spec.h"

namespace recurc::runtime {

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

const Interface &Spec::interfaceFor(const Config &config) const {
  if (!interface)
    throw Error(Error::Kind::Unsupported, name +
                                              " is below the chunk level, so it can only be "
                                              "compiled further; run the spec that it came from");
  return config.compile.backward ? *backwardInterface : *interface;
}

} // namespace recurc::runtime
