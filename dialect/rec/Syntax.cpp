#include "dialect/rec/Syntax.h"

#include <charconv>
#include <cmath>

using namespace mlir;
using Delimiter = AsmParser::Delimiter;

namespace recurc::rec {

/// As in `at -1` or `at first 2`.
static ParseResult parsePick(AsmParser &parser, Pick &pick) {
  if (failed(parser.parseOptionalKeyword("at")))
    return success();
  if (succeeded(parser.parseOptionalKeyword("first")))
    pick.anchor = Anchor::First;
  else if (succeeded(parser.parseOptionalKeyword("last")))
    pick.anchor = Anchor::Last;
  else if (succeeded(parser.parseOptionalKeyword("span")))
    pick.anchor = Anchor::Span;
  return parser.parseInteger(pick.distance);
}

static ParseResult parseDim(AsmParser &parser, DimAttr &dim) {
  std::string name;
  std::string group;
  if (parser.parseKeywordOrString(&name))
    return failure();
  StringRef axis = name;
  bool variadic = axis.consume_back("..."); // the lexer counts dots as part of a name
  int block = 0;
  if (succeeded(parser.parseOptionalSlash()) &&
      failed(parser.parseOptionalKeywordOrString(&group)) && parser.parseInteger(block))
    return failure();
  bool optional = succeeded(parser.parseOptionalQuestion());
  Pick pick;
  if (parsePick(parser, pick))
    return failure();
  dim = DimAttr::get(parser.getContext(), axis, group, optional, variadic, block, pick);
  return success();
}

static void printDim(AsmPrinter &printer, DimAttr dim) {
  printer.printKeywordOrString(dim.getAxis());
  printer << (dim.getVariadic() ? "..." : "");
  if (!dim.getGroup().empty()) {
    printer << "/";
    printer.printKeywordOrString(dim.getGroup());
  }
  printer << (dim.getOptional() ? "?" : "");
  if (dim.getBlock() != 0)
    printer << "/" << dim.getBlock();
  Pick pick = dim.getPick();
  if (pick == Pick())
    return;
  printer << " at ";
  if (pick.isFixed())
    printer << stringifyAnchor(pick.anchor) << " ";
  printer << pick.distance;
}

Attribute DimAttr::parse(AsmParser &parser, Type) {
  DimAttr dim;
  if (parser.parseLess() || parseDim(parser, dim) || parser.parseGreater())
    return {};
  return dim;
}

void DimAttr::print(AsmPrinter &printer) const {
  printer << "<";
  printDim(printer, *this);
  printer << ">";
}

ParseResult parseAxis(AsmParser &parser, StringAttr &axis) {
  std::string name;
  if (parser.parseKeywordOrString(&name))
    return failure();
  axis = parser.getBuilder().getStringAttr(name);
  return success();
}

void printAxis(AsmPrinter &printer, Operation *, StringAttr axis) {
  printer.printKeywordOrString(axis.getValue());
}

ParseResult parseDims(AsmParser &parser, ArrayAttr &dims) {
  SmallVector<Attribute> parsed;
  auto parseOne = [&] {
    DimAttr dim;
    ParseResult result = parseDim(parser, dim);
    parsed.push_back(dim);
    return result;
  };
  if (parser.parseCommaSeparatedList(Delimiter::Square, parseOne))
    return failure();
  dims = parser.getBuilder().getArrayAttr(parsed);
  return success();
}

void printDims(AsmPrinter &printer, Operation *, ArrayAttr dims) {
  printer << "[";
  llvm::interleaveComma(dims.getAsRange<DimAttr>(), printer,
                        [&](DimAttr dim) { printDim(printer, dim); });
  printer << "]";
}

ParseResult parseNumber(AsmParser &parser, FloatAttr &number) {
  double sign = succeeded(parser.parseOptionalMinus()) ? -1 : 1;
  double value = INFINITY;
  if (failed(parser.parseOptionalKeyword("inf"))) {
    int64_t whole = 0;
    OptionalParseResult integer = parser.parseOptionalDecimalInteger(whole);
    value = static_cast<double>(whole);
    if (integer.has_value() ? failed(*integer) : failed(parser.parseFloat(value)))
      return failure();
  }
  number = parser.getBuilder().getF64FloatAttr(sign * value);
  return success();
}

void printNumber(AsmPrinter &printer, Operation *, FloatAttr number) {
  double value = number.getValueAsDouble();
  printer << (std::signbit(value) ? "-" : "");
  if (std::isinf(value)) {
    printer << "inf";
    return;
  }
  // The shortest digits that read back exactly. MLIR's floats need a point before an exponent.
  std::array<char, 32> buffer{};
  std::string text(buffer.data(),
                   std::to_chars(buffer.begin(), buffer.end(), std::fabs(value)).ptr);
  if (text.find('.') == std::string::npos)
    text.insert(std::min(text.find('e'), text.size()), ".0");
  printer << text;
}

ParseResult parseLoop(OpAsmParser &parser, OperationState &result) {
  Builder &builder = parser.getBuilder();
  Type f32 = builder.getF32Type();
  SmallVector<OpAsmParser::Argument> states;
  SmallVector<Attribute> stateAxes;
  auto parseState = [&]() -> ParseResult {
    SmallVector<Attribute> axes;
    auto parseOne = [&] {
      StringAttr axis;
      ParseResult parsed = parseAxis(parser, axis);
      axes.push_back(axis);
      return parsed;
    };
    OpAsmParser::UnresolvedOperand init;
    if (parser.parseArgument(states.emplace_back()) || parser.parseColon() ||
        parser.parseCommaSeparatedList(Delimiter::Square, parseOne) || parser.parseEqual() ||
        parser.parseOperand(init) || parser.resolveOperand(init, f32, result.operands))
      return failure();
    states.back().type = f32;
    stateAxes.push_back(builder.getArrayAttr(axes));
    return success();
  };
  SMLoc start = parser.getCurrentLocation();
  Region &region = *result.addRegion();
  if (parser.parseCommaSeparatedList(Delimiter::Paren, parseState) ||
      parser.parseRegion(region, states))
    return failure();
  if (region.empty() || region.front().empty() || !isa<YieldOp>(region.front().back()))
    return parser.emitError(start, "the step must end with 'rec.yield' of its next states, then "
                                   "its outputs");
  result.addAttribute("stateAxes", builder.getArrayAttr(stateAxes));
  result.types.assign(region.front().back().getNumOperands(), f32);
  return success();
}

void printLoop(OpAsmPrinter &printer, Operation *loop, ArrayAttr stateAxes) {
  Region &region = loop->getRegion(0);
  printer << " (";
  llvm::interleaveComma(region.getArguments(), printer, [&](BlockArgument state) {
    printer << state << " : [";
    llvm::interleaveComma(
        cast<ArrayAttr>(stateAxes[state.getArgNumber()]), printer,
        [&](Attribute axis) { printAxis(printer, loop, cast<StringAttr>(axis)); });
    printer << "] = " << loop->getOperand(state.getArgNumber());
  });
  printer << ") ";
  printer.printRegion(region, /*printEntryBlockArgs=*/false);
}

ParseResult ScanOp::parse(OpAsmParser &parser, OperationState &result) {
  return parseLoop(parser, result);
}

void ScanOp::print(OpAsmPrinter &printer) { printLoop(printer, *this, getStateAxes()); }

ParseResult FuncOp::parse(OpAsmParser &parser, OperationState &result) {
  Builder &builder = parser.getBuilder();
  Properties &properties = result.getOrAddProperties<Properties>();
  SmallVector<Attribute> axes;
  SmallVector<int64_t> sizes;
  auto parseSize = [&]() -> ParseResult {
    StringAttr axis;
    int64_t size = 0;
    if (parseAxis(parser, axis) ||
        (succeeded(parser.parseOptionalEqual()) && parser.parseInteger(size)))
      return failure();
    axes.push_back(axis);
    sizes.push_back(size);
    return success();
  };
  if (parser.parseSymbolName(properties.name) || parser.parseKeyword("heads") ||
      parser.parseLParen() || parseSize() || parser.parseRParen())
    return failure();
  properties.headAxis = cast<StringAttr>(axes.pop_back_val());
  properties.headSize = builder.getI64IntegerAttr(sizes.pop_back_val());
  if (succeeded(parser.parseOptionalKeyword("fixed")))
    properties.fixed = builder.getUnitAttr();
  if (succeeded(parser.parseOptionalKeyword("features")) &&
      parser.parseCommaSeparatedList(Delimiter::Paren, parseSize))
    return failure();
  properties.featureAxes = builder.getArrayAttr(axes);
  properties.featureSizes = builder.getDenseI64ArrayAttr(sizes);
  if (succeeded(parser.parseOptionalKeyword("packed")) && parser.parseAttribute(properties.packed))
    return failure();
  if (succeeded(parser.parseOptionalKeyword("strip")) &&
      parser.parseAttribute(properties.strip, builder.getI32Type()))
    return failure();
  if (parser.parseOptionalAttrDictWithKeyword(result.attributes))
    return failure();
  Region &region = *result.addRegion();
  if (parser.parseRegion(region))
    return failure();
  if (region.empty())
    region.emplaceBlock();
  return success();
}

void FuncOp::print(OpAsmPrinter &printer) {
  auto printSize = [&](Attribute axis, int64_t size) {
    printAxis(printer, *this, cast<StringAttr>(axis));
    printer << " = " << size;
  };
  printer << " ";
  printer.printSymbolName(getName());
  printer << " heads(";
  printSize(getHeadAxisAttr(), getHeadSizeAttr().getInt());
  printer << ")" << (getFixed() ? " fixed" : "") << " features(";
  llvm::interleaveComma(llvm::zip(getFeatureAxes(), getFeatureSizes()), printer,
                        [&](auto size) { std::apply(printSize, size); });
  printer << ")";
  if (getPacked())
    printer << " packed " << getPackedAttr();
  if (stripHeads() != 1)
    printer << " strip " << stripHeads();
  printer.printOptionalAttrDictWithKeyword((*this)->getDiscardableAttrDictionary().getValue());
  printer << " ";
  printer.printRegion(getRegion());
}

} // namespace recurc::rec
