#pragma once

#include <nlohmann/json.hpp>

#include <set>
#include <string_view>

namespace recurc {

/// Parses JSON from a file that may be damaged. Throws std::invalid_argument on a syntax error, on
/// a key that an object has twice, and on nesting so deep that a recursive walk over the result
/// could overflow the stack. A first pass, which builds nothing, checks all three.
inline nlohmann::json parseJson(std::string_view text) {
  using nlohmann::json;
  struct Checker : nlohmann::json_sax<json> {
    bool null() override { return true; }
    bool boolean(bool) override { return true; }
    bool number_integer(number_integer_t) override { return true; }
    bool number_unsigned(number_unsigned_t) override { return true; }
    bool number_float(number_float_t, const string_t &) override { return true; }
    bool string(string_t &) override { return true; }
    bool binary(binary_t &) override { return true; }
    bool start_array(size_t size) override { return start_object(size); }
    bool end_array() override { return end_object(); }
    bool start_object(size_t) override {
      constexpr size_t kDeepest = 32;
      if (keys.size() == kDeepest)
        throw std::invalid_argument("it nests more than " + std::to_string(kDeepest) + " deep");
      keys.emplace_back();
      return true;
    }
    bool end_object() override { return keys.pop_back(), true; }
    bool key(string_t &name) override {
      if (!keys.back().insert(name).second)
        throw std::invalid_argument("it has the key '" + name + "' twice");
      return true;
    }
    bool parse_error(size_t, const std::string &, const json::exception &error) override {
      throw std::invalid_argument(error.what());
    }

    /// The keys seen so far in each object or array that is still open, outermost first.
    std::vector<std::set<std::string>> keys;
  } checker;
  json::sax_parse(text, &checker);
  return json::parse(text);
}

} // namespace recurc
