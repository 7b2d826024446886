// libFuzzer's entry points. RECURC_READER names the reader, and tests/fuzz/run gives it seeds.
// An input may be refused. It may not crash, hang, or end in an internal error.
#include "runtime/jit/DiskCache.h"
#include "runtime/spec/Sealed.h"
#include "tools/recurc/Array.h"
#include "tools/recurc/Case.h"
#include "tools/recurc/Files.h"

#include <random>
#include <regex>

using namespace recurc;
using nlohmann::json;

extern "C" size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);

namespace {

std::string saved(const std::string &name, const std::string &bytes) {
  std::string path = std::getenv("RECURC_CACHE_DIR") + ("/" + name);
  std::ignore = replaceFile(path, {bytes}, 0600);
  return path;
}

/// The input's length picks the target, the direction and the form.
void compileSpec(const std::string &text) {
  Spec spec = Spec::parse("fuzz", text);
  json interface = json::parse(spec.interfaceJson());
  size_t choice = text.size();
  auto choose = [&](size_t count) { return std::exchange(choice, choice / count) % count; };
  Config config;
  config.target(std::array{"cpu", "sm_80", "sm_90a", "vulkan"}[choose(4)]).backward(choose(2) != 0);
  config.dtype(choose(2) != 0 ? RECURC_BF16 : RECURC_F32).segments(choose(5) == 0 ? 2 : 0);
  config.form(choose(3) == 0 ? RECURC_FORM_SERIAL : RECURC_FORM_AUTO);
  for (const json &feature : interface.is_null() ? json::array() : interface["features"])
    if (feature["history_of"].get<std::string>().empty())
      config.setNumber(feature["name"], std::min(feature["example"].get<int>(), 20));
  std::ignore = spec.emit(RECURC_LEVEL_CODE, config);
}

/// A digest would stop every change, so the input is what a digest covers.
void prepareBundle(const std::string &body) {
  Spec spec = Spec::parse("fuzz", "recurc bundle 1\n" + runtime::digestOf(body) + body);
  std::ignore = spec.interfaceJson();
  Tensors tensors;
  for (const json &tensor : json::parse(spec.exampleJson(Config().set("K", "16").set("V", "16"))))
    tensors.push_back({tensor["name"], nullptr, dtypeNamed(tensor["dtype"]), tensor["shape"]});
  std::ignore = spec.prepare(tensors).bind(tensors);
}

void readEntry(const std::string &body) {
  std::string key(runtime::kDigestLength, '0');
  saved(key + ".kernel", runtime::digestOf(body) + body);
  std::ignore = runtime::disk::find(key);
  std::ignore = cacheJson();
}

void readCases(const std::string &text) {
  for (const cli::Case &each : cli::casesOf(saved("cases.json", text)))
    std::ignore = each.config();
}

void readTensors(const std::string &bytes) {
  static const Spec spec = Spec::load("gla");
  std::ignore = spec.outputsJson(cli::viewsOf(cli::readSafetensors(saved("tensors", bytes))));
}

const std::map<std::string, void (*)(const std::string &)> kReaders{{"spec", compileSpec},
                                                                    {"bundle", prepareBundle},
                                                                    {"cache", readEntry},
                                                                    {"cases", readCases},
                                                                    {"safetensors", readTensors}};

/// Puts one name, op or axis list in the place of another, which often leaves the spec valid.
std::string swapWords(const std::string &text, std::minstd_rand &random) {
  static const std::array kinds{std::regex(R"(%\w+)"),         std::regex(R"(%\w+)"),
                                std::regex(R"(\b[A-Z]\b)"),    std::regex(R"((arith|math)\.\w+)"),
                                std::regex(R"(\[[^\]\n]*\])"), std::regex(R"( = [^\n]*)")};
  std::vector<std::smatch> found(
      std::sregex_iterator(text.begin(), text.end(), kinds[random() % kinds.size()]), {});
  if (found.empty())
    return text;
  size_t place = random() % found.size();
  return std::string(text).replace(found[place].position(), found[place].length(),
                                   found[random() % (place + 1)].str());
}

} // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  try {
    kReaders.at(std::getenv("RECURC_READER"))(std::string(data, data + size));
  } catch (const Failure &failure) {
    if (failure.status == RECURC_INTERNAL_ERROR)
      throw;
  } catch (const std::runtime_error &) {
    // The command line reports these as they are.
  }
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed) {
  std::minstd_rand random(seed);
  if (std::getenv("RECURC_READER") != std::string("spec") || random() % 8 == 0)
    return LLVMFuzzerMutate(data, size, most);
  std::string text =
      swapWords(std::string(data, data + size), random) + std::string(random() % 4, ' ');
  return text.copy(reinterpret_cast<char *>(data), most);
}
