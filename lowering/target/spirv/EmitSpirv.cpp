// From the gpu level to a SPIR-V module. Device pointers become 64-bit addresses, and pointers to
// shared memory become 32-bit byte offsets into one array of words.
//
// A kernel's arguments are a uniform buffer of 64-bit numbers. Entry 0 is the address of a buffer
// of zeros, which masked loads read, and the kernel's own arguments follow. Two push constants give
// the number of the dispatch's first block, and its slab.
#include "lowering/target/spirv/EmitSpirv.h"

#include "lowering/support/Types.h"
#include "lowering/target/spirv/SpirvThread.h"

#include "mlir/Conversion/ArithToSPIRV/ArithToSPIRV.h"
#include "mlir/Conversion/MathToSPIRV/MathToSPIRV.h"
#include "mlir/Conversion/SCFToSPIRV/SCFToSPIRV.h"
#include "mlir/Dialect/SPIRV/IR/SPIRVDialect.h"
#include "mlir/Dialect/SPIRV/Transforms/SPIRVConversion.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include "mlir/IR/Verifier.h"
#include "mlir/Target/SPIRV/Serialization.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using spirv::Capability;
using spirv::StorageClass;

namespace recurc {
namespace {

using distribute::kSharedSpace;

/// The push constants.
constexpr size_t kFirstBlockMember = 0, kSlabMember = 1, kPushedMembers = 2;

spirv::VerCapExtAttr requirementsOf(gpu::GPUModuleOp kernels) {
  llvm::SetVector<Capability> capabilities;
  capabilities.insert_range(
      std::array{Capability::Shader, Capability::Int64, Capability::StorageBuffer16BitAccess,
                 Capability::PhysicalStorageBufferAddresses, Capability::VulkanMemoryModel,
                 Capability::SignedZeroInfNanPreserve, Capability::GroupNonUniform,
                 Capability::GroupNonUniformShuffle});
  llvm::SetVector<spirv::Extension> extensions;
  kernels.walk([&](Operation *op) {
    for (Type type : op->getResultTypes()) {
      Type element = getElementTypeOrSelf(type);
      bool isMatrix = isa<spirv::CooperativeMatrixType>(type);
      if (isMatrix) {
        capabilities.insert(Capability::CooperativeMatrixKHR);
        extensions.insert(spirv::Extension::SPV_KHR_cooperative_matrix);
      }
      if (element.isF16())
        capabilities.insert_range(std::array{Capability::Float16, Capability::RoundingModeRTE});
      if (element.isBF16()) {
        capabilities.insert_range(
            std::array{Capability::BFloat16TypeKHR, Capability::RoundingModeRTE});
        extensions.insert(spirv::Extension::SPV_KHR_bfloat16);
      }
      if (isMatrix && element.isBF16())
        capabilities.insert(Capability::BFloat16CooperativeMatrixKHR);
    }
  });
  return spirv::VerCapExtAttr::get(spirv::Version::V_1_5, capabilities.getArrayRef(),
                                   extensions.getArrayRef(), kernels.getContext());
}

/// Rewrites what upstream's patterns do not take: arguments, ids, pointers and vectors.
class KernelTranslator {
public:
  KernelTranslator(spirv::ModuleOp module, const Kernel &kernel)
      : kernel(kernel), b(OpBuilder::atBlockEnd(module.getBody()).getUnknownLoc(), module.getBody(),
                          module.getBody()->end()) {}

  void run(gpu::GPUFuncOp source) {
    function = spirv::FuncOp::create(b, kernel.name, b.getFunctionType({}, {}));
    Block *entry = function.addEntryBlock();
    entry->getOperations().splice(entry->end(), source.getBody().front().getOperations());
    SmallVector<Operation *> ops;
    function.getBody().walk<WalkOrder::PreOrder>([&](Operation *op) { ops.push_back(op); });
    b.setInsertionPointToStart(entry);
    declareInterface();
    for (auto [index, parameter] : llvm::enumerate(source.getArguments()))
      parameter.replaceAllUsesWith(kernel.arguments[index].axis == kSlab
                                       ? b.widen(member(pushed, kSlabMember))
                                       : member(arguments, index + 1));
    for (Operation *op : ops) {
      b.setInsertionPoint(op);
      translate(op);
    }
    eraseUnused(function);
    b.setInsertionPointAfter(function);
    spirv::EntryPointOp::create(b, spirv::ExecutionModel::GLCompute, function, interface);
    spirv::ExecutionModeOp::create(b, function, spirv::ExecutionMode::LocalSize,
                                   {kernel.threads, 1, 1});
    spirv::ExecutionModeOp::create(b, function, spirv::ExecutionMode::SignedZeroInfNanPreserve,
                                   {32});
    // Without this, a conversion to 16 bits may truncate.
    if (llvm::is_contained(
            function->getParentOfType<spirv::ModuleOp>().getVceTripleAttr().getCapabilities(),
            Capability::RoundingModeRTE))
      spirv::ExecutionModeOp::create(b, function, spirv::ExecutionMode::RoundingModeRTE, {16});
  }

private:
  Value global(Type type, StorageClass space, StringRef name, auto... decorations) {
    OpBuilder outside(function);
    auto variable =
        spirv::GlobalVariableOp::create(outside, b.getLoc(), spirv::PointerType::get(type, space),
                                        kernel.name + "_" + name.str(), decorations...);
    interface.push_back(SymbolRefAttr::get(variable));
    return b.make<spirv::AddressOfOp>(variable);
  }
  Value builtin(spirv::BuiltIn which, Type type) {
    return b.make<spirv::LoadOp>(
        global(type, StorageClass::Input, spirv::stringifyBuiltIn(which), which));
  }
  Type blockOf(Type field, size_t count) {
    auto offsets = llvm::map_to_vector(
        llvm::seq(count), [&](size_t i) { return static_cast<uint32_t>(i * bytesOf(field)); });
    return spirv::StructType::get(SmallVector<Type>(count, field), offsets, {},
                                  {{spirv::Decoration::Block, b.getUnitAttr()}});
  }
  Value member(Value block, size_t index) {
    Value position =
        b.make<spirv::ConstantOp>(b.getI32Type(), b.getI32IntegerAttr(static_cast<int>(index)));
    return b.make<spirv::LoadOp>(b.make<spirv::AccessChainOp>(block, ValueRange(position)));
  }

  void declareInterface() {
    Type word = b.getI32Type();
    arguments = global(blockOf(b.getI64Type(), kernel.arguments.size() + 1), StorageClass::Uniform,
                       "arguments", /*descriptorSet=*/0U, /*binding=*/0U);
    pushed = global(blockOf(word, kPushedMembers), StorageClass::PushConstant, "place");
    shared = global(spirv::ArrayType::get(word, std::max<unsigned>(kernel.sharedBytes / 4, 1)),
                    StorageClass::Workgroup, "shared");
    // Vulkan does not promise that consecutive local invocation ids share a subgroup. Shuffles need
    // that, so a thread's number is built from its subgroup and its lane.
    lane = builtin(spirv::BuiltIn::SubgroupLocalInvocationId, word);
    Value subgroup = builtin(spirv::BuiltIn::SubgroupId, word);
    thread = b.bitAnd(b.add(b.mul(subgroup, builtin(spirv::BuiltIn::SubgroupSize, word)), lane),
                      kernel.threads - 1);
    Value group = b.make<spirv::CompositeExtractOp>(
        builtin(spirv::BuiltIn::WorkgroupId, VectorType::get(3, word)), ArrayRef(0));
    block = b.add(group, member(pushed, kFirstBlockMember));
  }

  static bool isShared(Value address) { return address.getType().isInteger(32); }
  Value sharedWord(Value address, int index = 0) {
    return b.make<spirv::AccessChainOp>(shared, ValueRange(b.add(b.shiftRight(address, 2), index)));
  }
  spirv::MemoryAccessAttr access(spirv::MemoryAccess how) {
    return spirv::MemoryAccessAttr::get(b.getContext(), how);
  }
  /// Threads pass values to one another through a kernel's overflow.
  /// Whether a block's threads pass values to one another through device memory.
  [[nodiscard]] bool sharesDeviceMemory() const {
    return kernel.overflowBytes != 0 || llvm::any_of(kernel.arguments, [](const Argument &x) {
             return x.tensor.starts_with(kScratchPrefix);
           });
  }
  spirv::MemoryAccessAttr deviceAccess() {
    using enum spirv::MemoryAccess;
    return access(sharesDeviceMemory() ? Aligned | NonPrivatePointer : Aligned);
  }
  Value devicePointer(Value address, Type type) {
    return b.make<spirv::ConvertUToPtrOp>(
        spirv::PointerType::get(type, StorageClass::PhysicalStorageBuffer), address);
  }

  /// Returns a vector as its separate words, and a 16-bit number widened to a word.
  Code::Values load(LLVM::LoadOp op) {
    Value address = op->getOperand(0);
    auto vector = dyn_cast<VectorType>(op.getType());
    int count = vector ? static_cast<int>(vector.getNumElements()) : 1;
    Type element = getElementTypeOrSelf(op.getType());
    Code::Values words;
    if (isShared(address)) {
      for (int i = 0; i < count; ++i)
        words.push_back(b.make<spirv::LoadOp>(sharedWord(address, i),
                                              access(spirv::MemoryAccess::NonPrivatePointer)));
      if (element.isInteger(16))
        words[0] = b.bitAnd(b.shiftRight(words[0], b.mul(b.bitAnd(address, 2), 8)), 0xffff);
      return words;
    }
    Value loaded =
        b.make<spirv::LoadOp>(devicePointer(address, count > 1 ? vector : element), deviceAccess(),
                              b.getI32IntegerAttr(count * bytesOf(element)));
    if (count == 1)
      return {element.isInteger(16) ? b.make<spirv::UConvertOp>(b.getI32Type(), loaded) : loaded};
    for (int i = 0; i < count; ++i)
      words.push_back(b.make<spirv::CompositeExtractOp>(loaded, ArrayRef(i)));
    return words;
  }

  /// Shared memory has only whole words, and another thread may store the word's other half.
  void storeHalfWord(Value address, Value bits) {
    constexpr int kHalf = 0xffff;
    Value shift = b.mul(b.bitAnd(address, 2), 8), word = sharedWord(address);
    spirv::AtomicAndOp::create(b, word, spirv::Scope::Workgroup, spirv::MemorySemantics::None,
                               b.bitXor(b.shiftLeft(b.i32(kHalf), shift), -1));
    spirv::AtomicOrOp::create(b, word, spirv::Scope::Workgroup, spirv::MemorySemantics::None,
                              b.shiftLeft(b.bitAnd(bits, kHalf), shift));
  }

  void store(LLVM::StoreOp op) {
    Value address = op->getOperand(1);
    // The stored value always comes from an op that truncates a word to 16 bits, or that gathers
    // words into a vector. Its operands are stored directly.
    Operation *maker = op.getValue().getDefiningOp();
    bool isNarrow = isa<arith::TruncIOp>(maker);
    ValueRange words = maker->getOperands();
    if (isShared(address) && isNarrow) {
      storeHalfWord(address, words[0]);
    } else if (isShared(address)) {
      for (int i = 0; i < std::ssize(words); ++i)
        spirv::StoreOp::create(b, sharedWord(address, i), words[i],
                               access(spirv::MemoryAccess::NonPrivatePointer), nullptr);
    } else {
      Value stored;
      if (isNarrow)
        stored = b.make<spirv::UConvertOp>(b.getI16Type(), words[0]);
      else if (words.size() == 1)
        stored = words[0];
      else
        stored = b.make<spirv::CompositeConstructOp>(op.getValue().getType(), words);
      spirv::StoreOp::create(
          b, devicePointer(address, stored.getType()), stored, deviceAccess(),
          b.getI32IntegerAttr(isNarrow ? 2 : 4 * static_cast<int>(words.size())));
    }
    op.erase();
  }

  static void replaceUsers(Operation *op, ValueRange values) {
    for (Operation *user : op->getUsers())
      user->replaceAllUsesWith(values);
  }

  void translate(Operation *op) {
    auto replace = [&](Value value) { op->getResult(0).replaceAllUsesWith(value); };
    TypeSwitch<Operation *>(op)
        .Case([&](gpu::ThreadIdOp) { replaceUsers(op, thread); })
        .Case([&](gpu::LaneIdOp) { replaceUsers(op, lane); })
        .Case([&](gpu::BlockIdOp) { replaceUsers(op, block); })
        .Case([&](gpu::BarrierOp) {
          distribute::createBarrier(b, spirv::Scope::Workgroup, sharesDeviceMemory());
          op->erase();
        })
        .Case([&](gpu::ReturnOp) {
          spirv::ReturnOp::create(b);
          op->erase();
        })
        .Case([&](LLVM::AddressOfOp symbol) {
          replace(symbol.getType().getAddressSpace() == kSharedSpace ? b.i32(0)
                                                                     : member(arguments, 0));
        })
        .Case<LLVM::IntToPtrOp, LLVM::PtrToIntOp, LLVM::ExpectOp>(
            [&](auto) { replace(op->getOperand(0)); })
        .Case([&](LLVM::GEPOp element) {
          replace(
              b.add(op->getOperand(0), b.mul(op->getOperand(1), bytesOf(element.getElemType()))));
        })
        .Case([&](arith::SelectOp) { op->getResult(0).setType(op->getOperand(1).getType()); })
        .Case([&](UnrealizedConversionCastOp) {
          Value address = op->getOperand(0);
          replace(isShared(address) ? sharedWord(address) : devicePointer(address, b.getI32Type()));
        })
        .Case([&](LLVM::CountLeadingZerosOp) {
          replace(b.make<math::CountLeadingZerosOp>(op->getOperand(0)));
        })
        .Case([&](LLVM::LoadOp read) {
          Code::Values words = load(read);
          if (words.size() == 1 && words[0].getType() == read.getType())
            return replace(words[0]);
          replaceUsers(op, words);
        })
        .Case([&](LLVM::StoreOp write) { store(write); });
  }

  const Kernel &kernel;
  Code b;
  spirv::FuncOp function;
  SmallVector<Attribute> interface;
  Value arguments, pushed, shared, lane, thread, block;
};

/// MLIR's conversion of `scf.for` makes a variable for each result, but stores to it only at the
/// end of an iteration, so a loop that never runs would return garbage. This also stores the
/// carried values in the loop's header, which always runs.
void keepResultsOfEmptyLoop(spirv::LoopOp loop) {
  Block *header = loop.getHeaderBlock();
  OpBuilder b = OpBuilder::atBlockBegin(header);
  Operation *variable = loop;
  for (Value carried : llvm::reverse(header->getArguments().drop_front())) {
    variable = variable->getPrevNode();
    spirv::StoreOp::create(b, loop.getLoc(), cast<spirv::VariableOp>(variable), carried);
  }
}

LogicalResult convertArithmetic(spirv::ModuleOp module) {
  MLIRContext *context = module.getContext();
  auto environment =
      spirv::TargetEnvAttr::get(module.getVceTripleAttr(), spirv::getDefaultResourceLimits(context),
                                spirv::ClientAPI::Vulkan);
  SPIRVTypeConverter types(environment);
  ScfToSPIRVContext loops;
  RewritePatternSet patterns(context);
  arith::populateArithToSPIRVPatterns(types, patterns);
  populateMathToSPIRVPatterns(types, patterns);
  populateSCFToSPIRVPatterns(types, loops, patterns);
  ConversionTarget target(*context);
  // Upstream also has patterns that make OpenCL's instructions.
  target.addDynamicallyLegalDialect<spirv::SPIRVDialect>(
      [](Operation *op) { return !op->getName().getStringRef().starts_with("spirv.CL."); });
  target.addIllegalOp<spirv::OrderedOp, spirv::UnorderedOp>();
  if (failed(applyFullConversion(module, target, std::move(patterns))))
    return failure();
  module.walk(keepResultsOfEmptyLoop);
  return success();
}

} // namespace

FailureOr<std::string> emitSpirv(ModuleOp module, Plan &plan, bool isSeparate) {
  auto sources = *module.getOps<gpu::GPUModuleOp>().begin();
  spirv::VerCapExtAttr requirements = requirementsOf(sources);
  SmallVector<Kernel *> kernels;
  for (Variant *variant : plan.variants())
    kernels.push_back(&variant->kernel);
  std::string code;
  size_t together = isSeparate ? 1 : kernels.size();
  for (size_t first = 0; first < kernels.size(); first += together) {
    OpBuilder b = OpBuilder::atBlockEnd(module.getBody());
    auto made =
        spirv::ModuleOp::create(b, module.getLoc(), spirv::AddressingModel::PhysicalStorageBuffer64,
                                spirv::MemoryModel::Vulkan, requirements);
    for (const Kernel *kernel : ArrayRef(kernels).slice(first, together)) {
      auto source = sources.lookupSymbol<gpu::GPUFuncOp>(kernel->name);
      if (!source || source.getNumArguments() != kernel->arguments.size())
        return emitError(module.getLoc(), "the plan does not match the kernel '")
               << kernel->name << "'; start again from the spec";
      KernelTranslator(made, *kernel).run(source);
    }
    SmallVector<uint32_t, 0> words;
    if (failed(convertArithmetic(made)) || failed(verify(made)) ||
        failed(spirv::serialize(made, words, {.emitSymbolName = false})))
      return failure();
    size_t start = code.size();
    code.append(reinterpret_cast<const char *>(words.data()), words.size_in_bytes());
    for (Kernel *kernel : ArrayRef(kernels).slice(first, together)) {
      kernel->codeStart = start;
      kernel->codeBytes = words.size_in_bytes();
    }
  }
  return code;
}

FailureOr<std::string> emitMatrixProbe(ModuleOp module, const Target &target, Plan &plan) {
  Kernel kernel{.name = "recurc_probe",
                .arguments = {{Argument::Kind::Pointer, "probe"}},
                .threads = kWarpSize,
                .sharedBytes = target.reservedBytes};
  plan.steps = {{"the layout of cooperative matrices", {{.kernel = kernel}}}};
  ImplicitLocOpBuilder b = ImplicitLocOpBuilder::atBlockEnd(module.getLoc(), module.getBody());
  b.setInsertionPointToEnd(gpu::GPUModuleOp::create(b, "kernels").getBody());
  auto function = gpu::GPUFuncOp::create(
      b, kernel.name, b.getFunctionType(LLVM::LLVMPointerType::get(b.getContext()), {}));
  distribute::SpirvThread thread(function, target);
  thread.probeMatrices(target.vulkan->bf16 != 0 ? b.getBF16Type() : b.getF16Type(),
                       function.getArgument(0));
  gpu::ReturnOp::create(thread.b);
  return emitSpirv(module, plan, /*isSeparate=*/true);
}

} // namespace recurc
