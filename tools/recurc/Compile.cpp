// The commands that write files.
#include "tools/recurc/Commands.h"
#include "tools/recurc/Files.h"

#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Program.h"

#include <nlohmann/json.hpp>

namespace recurc::cli {
namespace {

std::string findPtxas() {
  std::string self = llvm::sys::fs::getMainExecutable(nullptr, nullptr);
  if (auto found = llvm::sys::findProgramByName("ptxas"))
    return *found;
  if (auto found = llvm::sys::findProgramByName("ptxas", {llvm::sys::path::parent_path(self)}))
    return *found;
  throw std::runtime_error("--emit cubin needs ptxas, from the CUDA Toolkit; put it on PATH");
}

std::string assemble(const std::string &ptx, const std::string &target) {
  auto temporary = [](llvm::StringRef extension) {
    llvm::SmallString<128> path;
    if (std::error_code error = llvm::sys::fs::createTemporaryFile("recurc", extension, path))
      throw std::runtime_error("cannot create a temporary file: " + error.message());
    return path.str().str();
  };
  std::string ptxas = findPtxas(), source = temporary("ptx"), cubin = temporary("cubin");
  llvm::FileRemover removeSource(source), removeCubin(cubin);
  writeFile(source, {ptx});
  if (llvm::sys::ExecuteAndWait(ptxas, {ptxas, "-arch=" + target, source, "-o", cubin}) != 0)
    throw std::runtime_error(ptxas + " failed; it must be recent enough to know " + target);
  return readFile(cubin)->getBuffer().str();
}

/// Writes a bundle with a kernel for each target and case, and a second for a case's backward pass.
void compileBundle(const Request &request) {
  bool hasCases = isCaseFile(request.settings.spec);
  std::vector<Case> cases = hasCases ? selectCases(request) : std::vector{request.settings};
  Spec spec = Spec::load(cases[0].spec);
  std::vector<Config> configs;
  for (const std::string &target : request.targets)
    for (Case each : cases) {
      each.target = target;
      for (const Case &pass : each.passes(spec)) {
        reportRemarks(nlohmann::json::parse(spec.emit(RECURC_LEVEL_CHUNK, pass.config()).planJson));
        configs.push_back(pass.config());
      }
    }
  writeFile(request.output, {spec.bundle(configs)});
}

} // namespace

void compile(const Request &request) {
  if (request.emit == "bundle")
    return compileBundle(request);
  if (request.targets.size() > 1)
    throw std::runtime_error("only --emit bundle takes more than one --target");
  const Case &settings = request.settings;
  bool isVulkan = settings.target.starts_with("vulkan");
  if ((settings.target == "cpu" || isVulkan) && (request.emit == "ptx" || request.emit == "cubin"))
    throw std::runtime_error("--emit " + request.emit +
                             " needs a GPU target of NVIDIA's, such as sm_90a");
  if (request.emit == "spirv" && !isVulkan)
    throw std::runtime_error("--emit spirv needs --target vulkan");
  const std::map<std::string, recurc_level> levels{{"rec", RECURC_LEVEL_REC},
                                                   {"chunk", RECURC_LEVEL_CHUNK},
                                                   {"plan", RECURC_LEVEL_PLAN},
                                                   {"tile", RECURC_LEVEL_TILE},
                                                   {"gpu", RECURC_LEVEL_GPU}};
  recurc_level level = levels.contains(request.emit) ? levels.at(request.emit) : RECURC_LEVEL_CODE;
  Spec spec = Spec::load(settings.spec);
  Emitted emitted = spec.emit(level, settings.pass(spec, /*isBackward=*/true).config());
  reportRemarks(nlohmann::json::parse(emitted.planJson));
  writeFile(request.output,
            {request.emit == "cubin" ? assemble(emitted.output, settings.target) : emitted.output});
}

void run(const Request &request) {
  Spec spec = Spec::load(request.settings.spec);
  Arrays inputs = readSafetensors(request.input);
  if (request.settings.dtypes.contains("") || llvm::any_of(inputs, [&](const Array &x) {
        return request.settings.dtypes.contains(x.name);
      }))
    throw std::runtime_error("inputs keep the types that they have in the file; --dtype can set an "
                             "output's, as in --dtype out=f32");
  std::erase_if(
      inputs, [&](const Array &x) { return llvm::is_contained(request.settings.without, x.name); });
  // An f64 input, like --f64, makes the CPU the default device.
  Request forDevice = request;
  forDevice.settings.f64 |= llvm::is_contained(
      llvm::map_range(inputs, [](const Array &x) { return x.dtype; }), RECURC_F64);
  auto isGradient = [](const Array &x) { return x.name.starts_with("grad_"); };
  Case settings = request.settings;
  settings.backward = llvm::any_of(inputs, isGradient);
  Arrays results;
  auto runPass = [&](bool isBackward) {
    Job job(spec, settings.pass(spec, isBackward).config(), inputs, forDevice.device().device);
    reportRemarks(nlohmann::json::parse(job.kernel.planJson()));
    job.run();
    std::ranges::move(job.outputs, std::back_inserter(results));
  };
  if (settings.backward)
    runPass(true);
  std::erase_if(inputs, isGradient);
  runPass(false);
  writeSafetensors(request.output, results);
}

} // namespace recurc::cli
