#include "runtime/call/Config.h"

#include "dialect/contract/Indices.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"

#include <cmath>

namespace recurc::runtime {

Error unknownName(const std::string &kind, const std::string &name,
                  const std::vector<std::string> &known) {
  auto distance = [&](llvm::StringRef other) { return other.edit_distance_insensitive(name); };
  auto nearest = std::ranges::min_element(known, {}, distance);
  // A name is suggested only if fewer than half of the given one's letters must change.
  bool isClose = nearest != known.end() && 2 * distance(*nearest) < name.size();
  return invalid("unknown " + kind + " '" + name + "'" +
                 (isClose ? " (did you mean '" + *nearest + "'?)" : "") +
                 "; expected one of: " + llvm::join(known, ", "));
}

bool hasAxis(const std::vector<Dim> &dims, const std::string &axis) {
  return std::ranges::find(dims, axis, &Dim::axis) != dims.end();
}

std::string describe(const std::vector<Dim> &dims) {
  std::vector<std::string> names;
  names.reserve(dims.size());
  for (const Dim &dim : dims)
    names.push_back(dim.axis + (dim.group.empty() ? "" : "/" + dim.group) +
                    (dim.optional ? "?" : "") + (dim.variadic ? "..." : ""));
  return "[" + llvm::join(names, ", ") + "]";
}

Settings::Settings(const Interface &interface, const Config &config)
    : interface(interface), isBackward(config.compile.backward), segments(config.segments),
      padSlot(config.padSlot), checkpointTokens(config.checkpointTokens) {
  std::vector<std::string> names{kBatchAxis, kTimeAxis, interface.heads.name};
  for (const SizeDecl &feature : interface.features)
    names.push_back(feature.name);
  for (const TensorDecl &input : interface.inputs)
    for (const Dim &dim : input.dims)
      if (!dim.group.empty() && !llvm::is_contained(names, dim.group))
        names.push_back(dim.group);
  for (const OptionDecl &option : interface.options)
    names.push_back(option.name);

  for (const auto &[name, value] : config.values) {
    if (!llvm::is_contained(names, name))
      throw unknownName("size or option", name, names);
    const double *number = std::get_if<double>(&value);
    auto option = std::ranges::find(interface.options, name, &OptionDecl::name);
    if (option == interface.options.end()) {
      if (number == nullptr || !(*number >= 0 && *number <= kLargestSize) ||
          *number != std::floor(*number))
        throw invalid("the size " + name + " must be a whole number from 0 to " +
                      std::to_string(kLargestSize));
      sizes[name] = static_cast<int64_t>(*number);
      continue;
    }
    // A boolean option also takes the numbers 0 and 1.
    OptionValue given = value;
    if (option->isBoolean && number != nullptr && (*number == 0 || *number == 1))
      given = *number == 1;
    if (option->isBoolean != std::holds_alternative<bool>(given) || (number && std::isnan(*number)))
      throw invalid("the option '" + name + "' takes " +
                    (option->isBoolean ? "true or false" : "a number"));
    if (given != option->defaultValue)
      options[name] = given;
  }

  // tensor() throws for a name that the spec does not have.
  for (const auto &name : llvm::concat<const std::string>(llvm::make_first_range(config.dtypes),
                                                          llvm::make_first_range(config.present)))
    if (!isIndex(name))
      std::ignore = tensor(name);
  for (const auto &[name, axes] : config.droppedAxes)
    for (const std::string &axis : axes)
      if (const std::vector<Dim> &dims = dimsOf(tensor(name));
          llvm::none_of(dims, [&](const Dim &dim) { return dim.axis == axis && dim.optional; }))
        throw invalid("'" + name + "' is " + describe(dims) + ", so it cannot drop the axis " +
                      axis);
}

bool Settings::flag(const std::string &name) const {
  auto set = options.find(name);
  if (set != options.end())
    return std::get<bool>(set->second);
  return std::ranges::find(interface.options, name, &OptionDecl::name)->defaultValue ==
         OptionValue(true);
}

const std::vector<Dim> &Settings::dimsOf(const TensorDecl &tensor) const {
  return !tensor.alternateOption.empty() && flag(tensor.alternateOption) ? tensor.alternateDims
                                                                         : tensor.dims;
}

bool Settings::isEnabled(const TensorDecl &tensor) const {
  return tensor.enabledBy.empty() || flag(tensor.enabledBy);
}

const TensorDecl &Settings::tensor(const std::string &name) const {
  std::vector<std::string> known;
  for (const TensorDecl &decl :
       llvm::concat<const TensorDecl>(interface.inputs, interface.outputs)) {
    if (decl.name == name)
      return decl;
    known.push_back(decl.name);
  }
  known.insert(known.end(), kIndexTensors.begin(), kIndexTensors.end());
  throw unknownName("tensor", name, known);
}

bool Settings::isIndex(const std::string &name) const {
  return llvm::is_contained(kIndexTensors, name) &&
         llvm::none_of(llvm::concat<const TensorDecl>(interface.inputs, interface.outputs),
                       [&](const TensorDecl &decl) { return decl.name == name; });
}

bool Settings::isOutput(const TensorDecl &tensor) const {
  return llvm::is_contained(llvm::make_pointer_range(interface.outputs), &tensor);
}

} // namespace recurc::runtime
