// What each lane computes by itself. Approximate functions are computed exactly.
#include "tests/simulator/Block.h"
#include "tests/simulator/Numbers.h"

namespace simulator {
namespace {

/// The function of the instruction's operands, which have these types.
template <class... Inputs, class Function>
Action lanewise(const Instruction &instruction, Function function) {
  std::array<int, sizeof...(Inputs)> from{};
  for (size_t i = 0; i < from.size(); ++i)
    from[i] = instruction.row(i + 1);
  return [to = instruction.row(0), from, function](Warp &warp) {
    return [&]<size_t... I>(std::index_sequence<I...>) {
      const std::array<const Row *, sizeof...(I)> rows{&warp.rows[from[I]]...};
      return warp.set(
          to, [&](int lane) { return toBits(function(fromBits<Inputs>((*rows[I])[lane])...)); });
    }(std::index_sequence_for<Inputs...>());
  };
}

/// Calls `visit` with a zero of the type.
template <class Visit>
Action withType(const std::string &type, Visit visit) {
  int bits = bitsOf(type);
  if (type == "f32" || type == "f64")
    return bits == 32 ? visit(0.0F) : visit(0.0);
  if (type[0] == 's')
    return bits == 16 ? visit(int16_t{}) : bits == 32 ? visit(int32_t{}) : visit(int64_t{});
  if (type.find('f') != std::string::npos)
    return {};
  return bits == 16 ? visit(uint16_t{}) : bits == 32 ? visit(uint32_t{}) : visit(uint64_t{});
}

/// `number` gives the value that an operand's bits stand for.
template <class T, class Decode = std::identity>
Action compare(const Instruction &instruction, Decode number = {}) {
  // The outcomes that give true: less, equal, greater and unordered.
  static const std::map<std::string, int> outcomes{
      {"lt", 1},  {"lo", 1},   {"eq", 2},   {"le", 3},   {"ls", 3},   {"gt", 4},
      {"hi", 4},  {"ne", 5},   {"ge", 6},   {"hs", 6},   {"num", 7},  {"nan", 8},
      {"ltu", 9}, {"equ", 10}, {"leu", 11}, {"gtu", 12}, {"neu", 13}, {"geu", 14}};
  if (instruction.operands.size() != 3 || instruction.operands[0].rows.size() != 1)
    return {};
  return lanewise<T, T>(instruction,
                        [number, wanted = outcomes.at(instruction.modifiers[0])](T left, T right) {
                          auto x = number(left), y = number(right);
                          return (wanted & (x < y ? 1 : x == y ? 2 : x > y ? 4 : 8)) != 0;
                        });
}

/// The function of a `min` or a `max`.
template <class T>
auto extreme(const Instruction &instruction) {
  return [isMax = instruction.name == "max", keepsNan = instruction.has("NaN")](T x, T y) -> T {
    if (std::isnan(x) || std::isnan(y))
      return keepsNan ? NAN : std::isnan(x) ? y : x;
    return (x == y ? std::signbit(x) : x < y) == isMax ? y : x;
  };
}

template <class T>
Action floating(const Instruction &instruction) {
  const std::string &name = instruction.name;
  if (instruction.has("sat") || instruction.has("rz") || instruction.has("rm") ||
      instruction.has("rp"))
    return {};
  auto unary = [&](auto function) {
    return lanewise<T>(instruction, [function, flushes = instruction.has("ftz")](T x) -> T {
      return flushes ? flushed<T>(function(flushed(x))) : function(x);
    });
  };
  auto binary = [&](auto function) {
    if (instruction.has("ftz"))
      return lanewise<T, T>(instruction, [function](T x, T y) {
        return flushed<T>(function(flushed(x), flushed(y)));
      });
    return lanewise<T, T>(instruction, function);
  };
  if (name == "add" || name == "sub")
    return name == "add" ? binary(std::plus<T>()) : binary(std::minus<T>());
  if (name == "mul" || name == "div")
    return name == "mul" ? binary(std::multiplies<T>()) : binary(std::divides<T>());
  if (name == "fma" && !instruction.has("ftz"))
    return lanewise<T, T, T>(instruction, [](T x, T y, T z) { return std::fma(x, y, z); });
  if (name == "copysign")
    return binary([](T sign, T size) { return std::copysign(size, sign); });
  if (name == "min" || name == "max")
    return binary(extreme<T>(instruction));
  static const std::map<std::string, T (*)(T)> functions{
      {"neg", [](T x) { return -x; }},
      {"abs", [](T x) { return std::abs(x); }},
      {"rcp", [](T x) { return 1 / x; }},
      {"sqrt", [](T x) { return std::sqrt(x); }},
      {"rsqrt", [](T x) { return 1 / std::sqrt(x); }},
      {"ex2", [](T x) { return std::exp2(x); }},
      {"lg2", [](T x) { return std::log2(x); }},
      {"sin", [](T x) { return std::sin(x); }},
      {"cos", [](T x) { return std::cos(x); }},
      {"tanh", [](T x) { return std::tanh(x); }}};
  return functions.contains(name) ? unary(functions.at(name)) : Action();
}

template <class T>
Action multiply(const Instruction &instruction) {
  using Long = std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>;
  int shift = instruction.has("hi") ? 8 * sizeof(T) : 0;
  auto product = [shift](T x, T y) { return static_cast<uint64_t>(Long{x} * Long{y} >> shift); };
  if (instruction.name == "mul")
    return lanewise<T, T>(instruction, product);
  return lanewise<T, T, uint64_t>(instruction,
                                  [product](T x, T y, uint64_t z) { return product(x, y) + z; });
}

/// Results may have stray high bits, which no reader of the register looks at.
template <class T>
Action integer(const Instruction &instruction) {
  using U = uint64_t;
  constexpr uint32_t kBits = 8 * sizeof(T);
  const std::string &name = instruction.name;
  if (name == "mul" || name == "mad")
    return multiply<T>(instruction);
  if (name == "add" || name == "sub")
    return name == "add" ? lanewise<U, U>(instruction, std::plus<U>())
                         : lanewise<U, U>(instruction, std::minus<U>());
  if (name == "div" || name == "rem")
    return lanewise<T, T>(instruction, [isQuotient = name == "div"](T x, T y) -> U {
      if (y == 0 || (std::is_signed_v<T> && y == T(-1)))
        return y == 0 ? ~U{0} : isQuotient ? 0 - U(x) : 0;
      return isQuotient ? x / y : x % y;
    });
  if (name == "min" || name == "max")
    return lanewise<T, T>(instruction,
                          [isMax = name == "max", isRelu = instruction.has("relu")](T x, T y) {
                            T picked = (x < y) == isMax ? y : x;
                            return isRelu ? std::max<T>(picked, 0) : picked;
                          });
  if (name == "neg" || name == "abs")
    return lanewise<T>(instruction,
                       [always = name == "neg"](T x) { return always || x < 1 ? 0 - U(x) : U(x); });
  if (name == "shl")
    return lanewise<U, uint32_t>(instruction,
                                 [](U x, uint32_t by) { return by < kBits ? x << by : 0; });
  if (name == "shr")
    return lanewise<T, uint32_t>(instruction, [](T x, uint32_t by) -> T {
      return by < kBits ? x >> by : x >> (kBits - 1) >> 1;
    });
  if (name == "clz")
    return lanewise<std::make_unsigned_t<T>>(instruction,
                                             [](auto x) { return std::countl_zero(x); });
  if (name == "bfe")
    return lanewise<T, uint8_t, uint8_t>(instruction, [](T x, uint32_t first, uint32_t count) {
      if (count == 0)
        return T{0};
      T shifted = first < kBits ? x >> first : x >> (kBits - 1) >> 1;
      uint32_t spare = kBits - std::min(count, +kBits);
      return T(T(U(shifted) << spare) >> spare);
    });
  return {};
}

Action bitwise(const Instruction &instruction) {
  using U = uint64_t;
  const std::string &name = instruction.name;
  if (name == "and")
    return lanewise<U, U>(instruction, std::bit_and<U>());
  if (name == "or" || name == "xor")
    return name == "or" ? lanewise<U, U>(instruction, std::bit_or<U>())
                        : lanewise<U, U>(instruction, std::bit_xor<U>());
  if (name == "not")
    return lanewise<U>(instruction, std::bit_not<U>());
  if (name == "selp")
    return lanewise<U, U, bool>(instruction,
                                [](U x, U y, bool isFirst) { return isFirst ? x : y; });
  if (name == "shf")
    return lanewise<uint32_t, uint32_t, uint32_t>(
        instruction, [isLeft = instruction.has("l"), wraps = instruction.has("wrap")](U low, U high,
                                                                                      uint32_t by) {
          by = wraps ? by & 31 : std::min(by, 32U);
          return (high << 32 | low) >> (isLeft ? 32 - by : by);
        });
  if (name == "prmt" && instruction.modifiers.size() == 1)
    return lanewise<uint32_t, uint32_t, uint32_t>(instruction, [](U low, U high, U picks) {
      U result = 0;
      for (int i = 0; i < 4; ++i, picks >>= 4) {
        U byte = (high << 32 | low) >> (8 * (picks & 7)) & 255;
        result |= ((picks & 8) != 0 ? (byte >> 7) * 255 : byte) << (8 * i);
      }
      return result;
    });
  return {};
}

Action move(const Instruction &instruction) {
  const std::vector<int> &to = instruction.operands[0].rows, &from = instruction.operands[1].rows;
  size_t width = bitsOf(instruction.types()[0]) / std::max(to.size(), from.size());
  if (from.size() > 1)
    return [=](Warp &warp) {
      return warp.set(to[0], [&](int lane) {
        uint64_t joined = 0;
        for (size_t i = 0; i < from.size(); ++i)
          joined |= (warp.rows[from[i]][lane] & ((uint64_t{1} << width) - 1)) << (i * width);
        return joined;
      });
    };
  return [=](Warp &warp) {
    for (size_t i = 0; i < to.size(); ++i)
      warp.set(to[i], [&](int lane) { return warp.rows[from[0]][lane] >> (i * width); });
    return true;
  };
}

/// The low bits, with their sign if the type has one.
auto extension(const std::string &type) {
  return [spare = 64 - bitsOf(type), isSigned = type[0] == 's'](uint64_t x) {
    return isSigned ? static_cast<uint64_t>(static_cast<int64_t>(x << spare) >> spare)
                    : x << spare >> spare;
  };
}

Action convert(const Instruction &instruction) {
  std::string to = instruction.types().at(0), from = instruction.types().at(1);
  auto isInteger = [](const std::string &type) { return type[0] == 's' || type[0] == 'u'; };
  if (instruction.has("sat") || instruction.has("rz") || instruction.has("relu"))
    return {};
  if (isInteger(to) && isInteger(from))
    return lanewise<uint64_t>(instruction, [read = extension(from), write = extension(to)](
                                               uint64_t x) { return write(read(x)); });
  bool isBrain = to[0] == 'b' || from[0] == 'b';
  if (to.ends_with("x2"))
    return lanewise<float, float>(instruction, [isBrain](float high, float low) {
      return uint32_t{narrow(high, isBrain)} << 16 | narrow(low, isBrain);
    });
  if (to.ends_with("f16"))
    return from != "f32"
               ? Action()
               : lanewise<float>(instruction, [=](float x) { return narrow(x, isBrain); });
  if (from.ends_with("f16"))
    return to != "f32"
               ? Action()
               : lanewise<uint16_t>(instruction, [=](uint16_t x) { return widen(x, isBrain); });
  double (*round)(double) = [](double x) { return x; };
  if (instruction.has("rni"))
    round = std::nearbyint;
  else if (instruction.has("rzi"))
    round = std::trunc;
  else if (instruction.has("rmi"))
    round = std::floor;
  else if (instruction.has("rpi"))
    round = std::ceil;
  if (bitsOf(to) == 8 || bitsOf(from) == 8)
    return {};
  return withType(from, [&]<class From>(From) {
    return withType(to, [&]<class To>(To) {
      return lanewise<From>(instruction, [round](From x) -> To {
        using Limits = std::numeric_limits<To>;
        if constexpr (std::is_integral_v<From>)
          return static_cast<To>(x);
        double y = round(x);
        if (std::is_integral_v<To> && !(y > double(Limits::min()) && y < double(Limits::max())))
          return std::isnan(y) ? 0 : y > 0 ? Limits::max() : Limits::min();
        return static_cast<To>(y);
      });
    });
  });
}

} // namespace

Action decodeScalar(const Instruction &instruction) {
  if (instruction.types().empty())
    return {};
  if (instruction.name == "mov" || instruction.name == "cvt")
    return instruction.name == "mov" ? move(instruction) : convert(instruction);
  if (Action action = bitwise(instruction))
    return action;
  if (instruction.name == "fma" && instruction.types().back() == "bf16x2")
    return lanewise<uint32_t, uint32_t, uint32_t>(
        instruction, [](uint32_t x, uint32_t y, uint32_t z) {
          auto half = [&](int shift) {
            float sum =
                std::fma(widen(x >> shift, true), widen(y >> shift, true), widen(z >> shift, true));
            return uint32_t{narrow(sum, true)} << shift;
          };
          return half(0) | half(16);
        });
  if (instruction.name == "setp" && instruction.types().back() == "f16")
    return compare<uint16_t>(instruction, [](uint16_t bits) { return widen(bits, false); });
  if ((instruction.name == "min" || instruction.name == "max") &&
      instruction.types().back() == "f16")
    return lanewise<uint16_t, uint16_t>(
        instruction, [pick = extreme<float>(instruction)](uint16_t x, uint16_t y) {
          return narrow(pick(widen(x, false), widen(y, false)), false);
        });
  if (instruction.name == "abs" && instruction.types().back() == "f16x2")
    return lanewise<uint32_t>(instruction, [](uint32_t x) { return x & 0x7fff7fffU; });
  if (instruction.name == "max" && instruction.types().back() == "f16x2")
    return lanewise<uint32_t, uint32_t>(
        instruction, [pick = extreme<float>(instruction)](uint32_t x, uint32_t y) {
          auto half = [&](int shift) {
            float larger = pick(widen(x >> shift, false), widen(y >> shift, false));
            return uint32_t{narrow(larger, false)} << shift;
          };
          return half(0) | half(16);
        });
  return withType(instruction.types().back(), [&]<class T>(T) {
    if (instruction.name == "setp")
      return compare<T>(instruction);
    if constexpr (std::is_integral_v<T>)
      return integer<T>(instruction);
    else
      return floating<T>(instruction);
  });
}

} // namespace simulator
