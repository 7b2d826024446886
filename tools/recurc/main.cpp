#include "tools/recurc/Commands.h"

#include <CLI/CLI.hpp>

#include <iostream>

using namespace recurc::cli;

namespace {

/// Exit codes.
constexpr int kFailure = 1, kBadUsage = 2;

/// A repeatable NAME=VALUE option. With `isNameOptional`, a bare VALUE gets the empty name.
void addPairs(CLI::App &command, const std::string &flag, std::map<std::string, std::string> &pairs,
              const std::string &form, const std::string &help, bool isNameOptional = false) {
  auto store = [&pairs, flag, form, isNameOptional](const std::vector<std::string> &texts) {
    for (const std::string &text : texts) {
      size_t equals = text.find('=');
      bool hasName = equals != std::string::npos;
      if (equals == 0 || (!hasName && !isNameOptional))
        throw CLI::ValidationError(flag, "expected " + form + ", not '" + text + "'");
      if (hasName)
        pairs[text.substr(0, equals)] = text.substr(equals + 1);
      else
        pairs[""] = text;
    }
  };
  command.add_option_function<std::vector<std::string>>(flag, store, help)
      ->type_name(form)
      ->allow_extra_args(false);
}

class CommandLine {
public:
  CommandLine() {
    app.set_version_flag("--version", std::string("recurc ") + recurc_version());
    app.require_subcommand(1);

    CLI::App &compiler =
        addSpecCommand(app, "compile", "Write the IR of one level, or the code", compile);
    compiler.get_option("--target")->required();
    compiler
        .add_option("--emit", request.emit,
                    "What to write; by default PTX, SPIR-V, or an object file for the CPU")
        ->check(CLI::IsMember(
            {"rec", "chunk", "plan", "tile", "gpu", "ptx", "cubin", "spirv", "bundle"}));
    compiler
        .add_option("-o,--out", request.output, "The file to write, or - for the standard output")
        ->required();
    addShapeFlags(compiler);

    CLI::App &runner = addSpecCommand(app, "run", "Run on the tensors of a file", run);
    runner.add_option("--in", request.input, "A safetensors file of inputs")->required();
    runner.add_option("-o,--out", request.output, "The safetensors file to write")->required();
    addDeviceFlags(runner);

    CLI::App &checker = addSpecCommand(app, "check", "Compare with the serial form in f64", check);
    CLI::App &timer =
        addSpecCommand(app, "bench", "Time a spec, or the cases of a .json file", bench);
    CLI::App &tuner = addSpecCommand(
        app, "tune", "Search for faster settings than the defaults, and cache them", tune);
    CLI::App &explainer =
        addSpecCommand(app, "explain", "Show the derived form and the kernels", explain);
    CLI::App &builtins = addCommand(app, "list", "List the built-in specs", listBuiltins);
    CLI::App &devices = addCommand(app, "devices", "List the devices", listDevices);
    CLI::App &cache =
        *app.add_subcommand("cache", "Manage compiled kernels")->require_subcommand(1);
    CLI::App &cached = addCommand(cache, "list", "List them", listCache);
    addCommand(cache, "clear", "Remove them", [](const Request &) { recurc::clearCache(); });
    CLI::App &warmer =
        addSpecCommand(cache, "warm", "Compile the cases of a .json file", warmCache);

    for (CLI::App *command : {&checker, &timer, &tuner, &explainer, &warmer}) {
      addShapeFlags(*command);
      addDeviceFlags(*command);
    }
    for (CLI::App *command : {&compiler, &explainer})
      command
          ->add_option("--with", request.settings.with,
                       "Take an integer tensor, such as state_slots")
          ->type_name("TENSOR")
          ->allow_extra_args(false)
          ->delimiter(',');
    for (CLI::App *command : {&checker, &timer, &tuner})
      command->add_option("--seed", request.seed, "Seeds the random inputs");
    for (CLI::App *command : {&timer, &tuner, &warmer})
      command->add_option("--case", request.caseName, "Only the case of this name");
    for (CLI::App *command : {&timer, &explainer, &builtins, &devices, &cached})
      command->add_flag("--json", request.asJson, "Print JSON");
    timer.add_flag("--no-check", request.skipsCheck, "Do not measure the error");
  }

  int execute(int argc, char **argv) {
    try {
      app.parse(argc, argv);
    } catch (const CLI::ParseError &error) {
      return app.exit(error) == 0 ? 0 : kBadUsage;
    }
    action(request);
    return 0;
  }

private:
  using Action = void (*)(const Request &);

  CLI::App &addCommand(CLI::App &parent, const std::string &name, const std::string &help,
                       Action chosen) {
    return *parent.add_subcommand(name, help)->callback([this, chosen] { action = chosen; });
  }

  CLI::App &addSpecCommand(CLI::App &parent, const std::string &name, const std::string &help,
                           Action chosen) {
    CLI::App &command = addCommand(parent, name, help, chosen);
    Case &settings = request.settings;
    command.add_option("SPEC", settings.spec, "A path, or the name of a built-in")->required();
    addPairs(command, "--set", settings.values, "NAME=VALUE", "Bind a size or an option");
    addPairs(command, "--dtype", settings.dtypes, "[TENSOR=]TYPE",
             "f32, bf16 or f16, for all tensors or one", true);
    command.add_option("--without", settings.without, "Leave out an optional input or an output")
        ->type_name("TENSOR")
        ->allow_extra_args(false)
        ->delimiter(',');
    CLI::Option *target = command.add_option_function<std::vector<std::string>>(
        "--target",
        [this](const std::vector<std::string> &names) {
          request.targets = names;
          request.settings.target = names.front();
        },
        "cpu, vulkan, or a chip such as sm_90a; a bundle may have several");
    target->allow_extra_args(false)->type_name("TARGET");
    if (name != "compile")
      target->expected(1);
    command
        .add_option("--segments", settings.segments,
                    "Cut each sequence into so many, which run in parallel")
        ->check(CLI::Range(1, 1024));
    command.add_option("--pad-slot", settings.padSlot, "The slot that marks padding");
    command.add_option("--checkpoint-every", settings.checkpointEvery,
                       "Tokens between the columns of checkpoint_slots");
    command.add_option("--form", settings.form, "A form that cannot be had is an error")
        ->check(CLI::IsMember(std::vector<std::string>(kForms.begin(), kForms.end())));
    command.add_option("--chunk", settings.chunk, "Tokens in a chunk")
        ->check(CLI::IsMember({16, 32, 64}));
    command.add_option("--shared-memory", settings.sharedMemory, "Cap a block's shared memory")
        ->type_name("BYTES");
    command.add_flag("--tf32", settings.tf32,
                     "Let f32 matrix products round their operands to tf32");
    command.add_flag("--f64", settings.f64, "Compute in f64, on the CPU");
    return command;
  }

  void addShapeFlags(CLI::App &command) {
    command.add_flag("--backward", request.settings.backward,
                     "Take the gradients too; for compile and explain, only them");
    addPairs(command, "--drop", request.settings.dropped, "TENSOR=AXIS",
             "Make a tensor lack an optional axis");
    command
        .add_option("--lengths", request.settings.lengths,
                    "Pack sequences of these lengths, with cu_seqlens")
        ->type_name("N,N,...")
        ->allow_extra_args(false)
        ->delimiter(',')
        ->check(CLI::Range(0, INT32_MAX));
  }

  void addDeviceFlags(CLI::App &command) {
    command
        .add_option("--backend", request.backend,
                    "By default CUDA, else a Vulkan GPU, else the CPU")
        ->check(CLI::IsMember({"auto", "cuda", "vulkan", "cpu"}));
    command.add_option("--device", request.deviceIndex, "Which GPU");
  }

  CLI::App app{"Compiles and runs sequence recurrences.", "recurc"};
  Request request;
  Action action = nullptr;
};

} // namespace

int main(int argc, char **argv) {
  try {
    int status = CommandLine().execute(argc, argv);
    if (!std::cout.flush())
      throw std::runtime_error("cannot write to the standard output; check that it is open, and "
                               "that its disk has room");
    return status;
  } catch (const std::bad_alloc &) {
    std::cerr << "error: out of memory; use smaller sizes\n";
  } catch (const std::exception &error) {
    // The compiler's diagnostics already start with "file:line:column: error: ".
    bool isPlaced = std::string_view(error.what()).find(": error: ") != std::string_view::npos;
    std::cerr << (isPlaced ? "" : "error: ") << error.what() << "\n";
  }
  return kFailure;
}
