#pragma once

#include "llvm/IR/Module.h"
#include "llvm/Support/Error.h"

namespace recurc {

/// An LLVM module with the context that owns its types.
struct LlvmProgram {
  llvm::LLVMContext context;
  std::unique_ptr<llvm::Module> module;
};

struct Machine {
  std::string triple, processor, features;
};

/// This process's processor.
const Machine &hostMachine();

/// May be called any number of times.
void initializeLlvm();

/// Optimizes a program and compiles it, to PTX for a GPU and to an object file for a CPU. What LLVM
/// treats as fatal, such as an instruction that the chip lacks, comes back as an error.
llvm::Expected<std::string> generateCode(std::unique_ptr<LlvmProgram> program,
                                         const Machine &machine);

} // namespace recurc
