// A layout says which thread and which register hold each element of a tile. It writes both numbers
// in digits, lowest first, and each digit moves along one named axis. This is a fragment of 16
// tokens by 16 keys, as the tensor cores hold an accumulator:
//
//   registers  [K 2 by 1, T 2 by 8, K 2 by 8]
//   threads    [K 2 by 2, K 2 by 4, T 2 by 1, T 2 by 2, T 2 by 4]
//
// Register 5 has the digits 1, 0, 1, so it lies 1 + 8 along K. Thread 22 has the digits 0, 1, 1, 0,
// 1, so it starts 4 along K and 1 + 4 along T. That register of that thread is then T = 5, K = 13.
//
// A vector along T that is combined with this tile takes its projection, which keeps only the
// digits of T:
//
//   registers  [T 2 by 8]
//   threads    [*, *, T 2 by 1, T 2 by 2, T 2 by 4]
//
// Threads 20 to 23 now all hold T = 5 and T = 13, which are the rows that they hold of the tile. So
// a broadcast moves no data, and a sum along K is a sum of registers and one shuffle for each `*`.
#include "dialect/tile/TileOps.h"

using namespace mlir;

namespace recurc::tile {

LayoutAttr layoutOf(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor ? dyn_cast_if_present<LayoutAttr>(tensor.getEncoding()) : LayoutAttr();
}

LayoutAttr LayoutAttr::of(MLIRContext *context, ArrayRef<Digit> registers,
                          ArrayRef<Digit> threads) {
  auto varies = [](const Digit &digit) { return digit.count > 1; };
  return get(context, llvm::filter_to_vector(registers, varies), threads);
}

LayoutAttr LayoutAttr::fragment(StringAttr row, int rows, StringAttr column, int columns,
                                int warps) {
  SmallVector<Digit> threads{{column, 2, 2}, {column, 2, 4}, {row, 2, 1}, {row, 2, 2}, {row, 2, 4}};
  int rowsAtOnce = 16 * warps;
  for (int stride = 16; stride < rowsAtOnce; stride *= 2)
    threads.push_back({row, 2, stride});
  return of(
      row.getContext(),
      {{column, 2, 1}, {row, 2, 8}, {column, columns / 8, 8}, {row, rows / rowsAtOnce, rowsAtOnce}},
      threads);
}

LayoutAttr LayoutAttr::cyclic(MLIRContext *context, ArrayRef<Extent> shape, int warps) {
  size_t bits = kLaneBits + llvm::Log2_32(warps);
  SmallVector<Digit> registers, threads;
  for (auto [axis, size] : llvm::reverse(shape)) {
    int stride = 1;
    for (; threads.size() < bits && size / stride % 2 == 0; stride *= 2)
      threads.push_back({axis, 2, stride});
    registers.push_back({axis, size / stride, stride});
  }
  threads.resize(bits);
  return of(context, registers, threads);
}

LayoutAttr LayoutAttr::coalesced(Extent rows, Extent columns, int width, int warps) {
  int threads = warps << kLaneBits, runs = columns.size / width;
  int across = std::gcd(runs, threads), down = std::min(threads / across, rows.size);
  SmallVector<Digit> bits;
  for (int stride = 1; stride < across; stride *= 2)
    bits.push_back({columns.axis, 2, stride * width});
  for (int stride = 1; stride < threads / across; stride *= 2)
    bits.push_back(stride < down ? Digit{rows.axis, 2, stride} : Digit());
  return of(columns.axis.getContext(),
            {{columns.axis, width, 1},
             {columns.axis, runs / across, width * across},
             {rows.axis, rows.size / down, down}},
            bits);
}

bool LayoutAttr::isFragment() const {
  if (getRegisters().size() < 3 || rowAxis() == columnAxis() || extent(columnAxis()) % 16 != 0)
    return false;
  return *this ==
         fragment(rowAxis(), extent(rowAxis()), columnAxis(), extent(columnAxis()), warps());
}

SmallVector<StringAttr> LayoutAttr::axes() const {
  SmallVector<StringAttr> names;
  for (const Digit &digit : llvm::concat<const Digit>(getRegisters(), getThreads()))
    if (digit.axis && !llvm::is_contained(names, digit.axis))
      names.push_back(digit.axis);
  std::ranges::sort(names, {}, &StringAttr::getValue);
  return names;
}

int LayoutAttr::extent(StringAttr axis) const {
  int last = 0;
  for (const Digit &digit : llvm::concat<const Digit>(getRegisters(), getThreads()))
    if (digit.axis == axis)
      last += (digit.count - 1) * digit.stride;
  return last + 1;
}

int LayoutAttr::registerCount() const {
  int count = 1;
  for (const Digit &digit : getRegisters())
    count *= digit.count;
  return count;
}

int LayoutAttr::coordinate(int number, StringAttr axis) const {
  int position = 0;
  for (const Digit &digit : getRegisters()) {
    if (digit.axis == axis)
      position += number % digit.count * digit.stride;
    number /= digit.count;
  }
  return position;
}

int LayoutAttr::runLength(StringAttr axis, int widest) const {
  for (const Digit &digit : getRegisters())
    if (digit.axis == axis && digit.stride == 1)
      return std::gcd(widest, digit.count);
  return 1;
}

int LayoutAttr::find(function_ref<int(StringAttr)> coordinates) const {
  // Along one axis, later digits have larger strides.
  llvm::SmallDenseMap<StringAttr, int> rest;
  int number = 0;
  for (const Digit &digit : llvm::reverse(getRegisters())) {
    int &left = rest.try_emplace(digit.axis, coordinates(digit.axis)).first->second;
    if (left < 0 || left / digit.stride >= digit.count)
      return -1;
    number = number * digit.count + left / digit.stride;
    left %= digit.stride;
  }
  return llvm::all_of(rest, [](auto entry) { return entry.second == 0; }) ? number : -1;
}

LayoutAttr LayoutAttr::project(function_ref<bool(StringAttr)> keep) const {
  auto isKept = [&](const Digit &digit) { return digit.axis && keep(digit.axis); };
  return get(
      getContext(), llvm::filter_to_vector(getRegisters(), isKept),
      llvm::map_to_vector(getThreads(), [&](Digit bit) { return isKept(bit) ? bit : Digit(); }));
}

LayoutAttr LayoutAttr::without(StringAttr axis) const {
  return project([&](StringAttr other) { return other != axis; });
}

LayoutAttr LayoutAttr::scattered(StringAttr axis) const {
  SmallVector<Digit> registers(without(axis).getRegisters()), threads(without(axis).getThreads());
  for (auto [bit, digit] : llvm::zip(threads, getThreads().take_front(kLaneBits))) {
    auto top = std::ranges::find_if(registers.rbegin(), registers.rend(),
                                    [](const Digit &x) { return x.count % 2 == 0; });
    if (digit.axis != axis || top == registers.rend())
      continue;
    top->count /= 2;
    bit = {top->axis, 2, top->count * top->stride};
  }
  return of(getContext(), registers, threads);
}

LayoutAttr LayoutAttr::renamed(ArrayRef<StringAttr> from, ArrayRef<StringAttr> to) const {
  auto rename = [&](Digit digit) {
    if (const auto *found = llvm::find(from, digit.axis); found != from.end())
      digit.axis = to[found - from.begin()];
    return digit;
  };
  return get(getContext(), llvm::map_to_vector(getRegisters(), rename),
             llvm::map_to_vector(getThreads(), rename));
}

RankedTensorType LayoutAttr::tileOf(Type element) const {
  auto shape = llvm::map_to_vector(axes(), [&](StringAttr axis) { return int64_t{extent(axis)}; });
  return RankedTensorType::get(shape, element, *this);
}

Attribute LayoutAttr::parse(AsmParser &parser, Type) {
  auto parseDigits = [&](SmallVector<Digit> &digits, bool areBits) {
    return parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, [&]() -> ParseResult {
      Digit &digit = digits.emplace_back();
      if (areBits && succeeded(parser.parseOptionalStar()))
        return success();
      std::string axis;
      if (parser.parseKeywordOrString(&axis) || parser.parseInteger(digit.count) ||
          parser.parseKeyword("by") || parser.parseInteger(digit.stride))
        return failure();
      digit.axis = parser.getBuilder().getStringAttr(axis);
      if (digit.count < 2 || digit.stride < 1 || (areBits && digit.count != 2))
        return parser.emitError(parser.getCurrentLocation(),
                                "a digit has a positive stride, and takes two values for a thread "
                                "and at least two for a register");
      return success();
    });
  };
  SmallVector<Digit> registers, threads;
  if (parser.parseLess() || parseDigits(registers, false) || parser.parseComma() ||
      parseDigits(threads, true) || parser.parseGreater())
    return {};
  // A block has at most 1,024 threads.
  constexpr size_t kMostThreadBits = 10;
  if (threads.size() > kMostThreadBits) {
    parser.emitError(parser.getNameLoc(), "a thread's number has at most 10 bits");
    return {};
  }
  return get(parser.getContext(), registers, threads);
}

void LayoutAttr::print(AsmPrinter &printer) const {
  auto printDigit = [&](const Digit &digit) {
    if (!digit.axis) {
      printer << "*";
      return;
    }
    printer.printKeywordOrString(digit.axis.getValue());
    printer << " " << digit.count << " by " << digit.stride;
  };
  printer << "<[";
  llvm::interleaveComma(getRegisters(), printer, printDigit);
  printer << "], [";
  llvm::interleaveComma(getThreads(), printer, printDigit);
  printer << "]>";
}

} // namespace recurc::tile
