#include "tests/simulator/Ptx.h"

#include <cmath>
#include <cstring>
#include <set>
#include <sstream>

namespace simulator {
namespace {

bool isWordLetter(char letter) { return std::isalnum(letter) || std::strchr("_$%.:", letter); }

class Parser {
public:
  explicit Parser(const std::string &text) : text(text) { advance(); }

  Module run() {
    Module module;
    while (!token.empty()) {
      std::string word = take();
      if (word == ".target") {
        module.target = take();
      } else if (word == ".version") {
        module.version = static_cast<int>(std::lround(10 * std::stod(take())));
      } else if (word == ".shared") {
        sharedNames.insert(declaration().name);
      } else if (word == ".entry") {
        kernel = &module.kernels[token];
        kernel->name = take();
        entry();
      } else if (word == ".func" || word == ".global" || word == ".const") {
        throw Fault("the simulator does not know " + word);
      }
    }
    return module;
  }

private:
  struct Scope {
    std::map<std::string, int> registers, labels;
    std::vector<std::pair<size_t, std::string>> branches;
  };
  struct Declaration {
    std::string name;
    size_t bytes = 0, alignment = 0;
  };

  void advance() {
    for (;; ++at) {
      if (text.compare(at, 2, "//") == 0)
        at = std::min(text.find('\n', at), text.size());
      if (at == text.size() || !std::isspace(text[at]))
        break;
      line += text[at] == '\n';
    }
    start = at;
    while (at < text.size() && isWordLetter(text[at]))
      ++at;
    at += at == start && at < text.size();
    token = text.substr(start, at - start);
  }

  std::string take() {
    if (token.empty())
      throw Fault("the PTX ends too early");
    std::string taken = token;
    advance();
    return taken;
  }

  bool accept(const char *wanted) { return token == wanted && !take().empty(); }

  Declaration declaration() {
    Declaration declared;
    while (token[0] == '.') {
      if (std::string word = take(); word == ".align")
        declared.alignment = std::stoul(take());
      else if (int bits = bitsOf(word.substr(1)))
        declared.bytes = bits / 8;
    }
    declared.name = take();
    declared.alignment = declared.bytes == 1 ? declared.alignment : declared.bytes;
    if (accept("[")) {
      declared.bytes *= token == "]" ? 0 : std::stoul(take());
      take();
    }
    return declared;
  }

  size_t place(const Declaration &declared, size_t &used) {
    size_t offset = (used + declared.alignment - 1) / declared.alignment * declared.alignment;
    used = offset + declared.bytes;
    return symbols[declared.name] = offset;
  }

  void entry() {
    size_t used = 0;
    while (!accept("{")) {
      if (std::string word = take(); word == ".param") {
        Declaration declared = declaration();
        kernel->parameters.push_back({place(declared, used), declared.bytes});
      } else if (word == ".maxntid") {
        kernel->mostThreads = std::stoi(take());
      } else if (word == ".reqnctapercluster") {
        kernel->blocksInCluster = std::stoi(take());
      }
    }
    scopes.emplace_back();
    while (!scopes.empty())
      statement();
    kernel->instructions.push_back({.text = "ret", .isExit = true});
  }

  void closeScope() {
    Scope scope = std::move(scopes.back());
    scopes.pop_back();
    for (const auto &[index, label] : scope.branches) {
      if (scope.labels.contains(label))
        kernel->instructions[index].target = scope.labels[label];
      else if (scopes.empty())
        throw Fault("there is no label " + label);
      else
        scopes.back().branches.emplace_back(index, label);
    }
  }

  void statement() {
    if (accept("{")) {
      scopes.emplace_back();
    } else if (accept("}")) {
      closeScope();
    } else if (accept(".local")) {
      place(declaration(), kernel->localBytes);
    } else if (accept(".reg")) {
      take();
      // Numbered registers get their rows when they are first used.
      while (!accept(";"))
        if (std::string name = take(); token != "<" && isWordLetter(name[0]))
          scopes.back().registers[name] = kernel->rows++;
    } else if (accept(".pragma")) {
      while (take() != ";") {
      }
    } else if (token.ends_with(':')) {
      std::string label = take();
      scopes.back().labels[label.substr(0, label.size() - 1)] =
          static_cast<int>(kernel->instructions.size());
    } else if (!accept(";")) {
      instruction();
    }
  }

  int64_t number(const std::string &word) {
    if (word == "-")
      return -number(take());
    bool isFloat = word.starts_with("0f") || word.starts_with("0d");
    return static_cast<int64_t>(isFloat ? std::stoull(word.substr(2), nullptr, 16)
                                        : std::stoull(word, nullptr, 0));
  }

  int constant(uint64_t value) {
    auto [found, isNew] = kernel->constants.try_emplace(value, kernel->rows);
    kernel->rows += isNew;
    return found->second;
  }

  int rowOf(const std::string &name) {
    for (auto scope = scopes.rbegin(); scope != scopes.rend(); ++scope)
      if (auto found = scope->registers.find(name); found != scope->registers.end())
        return found->second;
    if (symbols.contains(name) || sharedNames.contains(name))
      return constant(symbols.contains(name) ? symbols[name] : kSharedStart);
    if (name[0] != '%' && name != "_")
      throw Fault("there is no symbol " + name);
    if (name.find('.') != std::string::npos || name == "%laneid" || name == "%cluster_ctarank")
      kernel->specials[name] = kernel->rows;
    return scopes.front().registers[name] = kernel->rows++;
  }

  Operand operand() {
    Operand parsed;
    for (int depth = 0; depth > 0 || (token != "," && token != ";");) {
      std::string word = take();
      if (word == "[" || word == "{" || word == "]" || word == "}")
        depth += word == "[" || word == "{" ? 1 : -1;
      else if (word == "!")
        parsed.isNegated = true;
      else if (word == "+")
        parsed.offset = number(take());
      else if (int64_t value = 0; word == "-" || std::isdigit(word[0]))
        parsed.rows.push_back(constant(value = number(word))), parsed.offset = depth ? 0 : value;
      else if (word != "," && word != "|")
        parsed.rows.push_back(rowOf(word));
    }
    return parsed;
  }

  void instruction() {
    Instruction made{.text = text.substr(start, text.find(';', start) - start), .line = line};
    if (accept("@")) {
      made.isGuardNegated = accept("!");
      made.guard = rowOf(take());
    }
    std::istringstream parts(take());
    std::getline(parts, made.name, '.');
    for (std::string part; std::getline(parts, part, '.');)
      made.modifiers.push_back(part.starts_with("shared::") ? "shared" : part);
    if (made.name == "bra") {
      scopes.back().branches.emplace_back(kernel->instructions.size(), take());
    } else if (made.name == "ret" || made.name == "exit") {
      made.isExit = true;
    } else {
      while (token != ";") {
        made.operands.push_back(operand());
        accept(",");
      }
      decode(made);
    }
    kernel->instructions.push_back(std::move(made));
  }

  static void decode(Instruction &made) {
    made.isCollective = made.has("sync");
    made.isMove = made.name == "mov";
    made.isWarpgroupProduct = made.has("mma_async");
    made.hasResult = !made.operands.empty() && made.name != "st" && made.name != "stmatrix" &&
                     made.name != "red" && made.name != "cp" && made.name != "mbarrier" &&
                     made.name != "bar";
    for (auto *family : {decodeSynchronization, decodeMatrix, decodeAccess, decodeScalar})
      if (made.action = family(made); made.action)
        return;
    throw Fault("the simulator does not know `" + made.text + "`");
  }

  const std::string &text;
  size_t start = 0, at = 0;
  int line = 1;
  std::string token;
  Kernel *kernel = nullptr;
  std::vector<Scope> scopes;
  std::map<std::string, uint64_t> symbols;
  std::set<std::string> sharedNames;
};

} // namespace

int bitsOf(const std::string &type) {
  static const std::map<std::string, int> known = [] {
    std::map<std::string, int> bits{
        {"pred", 1}, {"bf16", 16}, {"tf32", 32}, {"f16x2", 32}, {"bf16x2", 32}};
    for (const char *kind : {"b", "u", "s", "f"})
      for (int width : {8, 16, 32, 64})
        bits[kind + std::to_string(width)] = width;
    return bits;
  }();
  return known.contains(type) ? known.at(type) : 0;
}

std::vector<std::string> Instruction::types() const {
  std::vector<std::string> found;
  std::ranges::copy_if(modifiers, std::back_inserter(found), bitsOf);
  return found;
}

Module parse(const std::string &text) { return Parser(text).run(); }

} // namespace simulator
