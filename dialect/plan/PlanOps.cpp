// The dialect's registration, its syntax and its accessors. Verify.cpp has its rules.
#include "dialect/plan/PlanOps.h"

#include "dialect/chunk/ChunkOps.h"
#include "dialect/contract/Interface.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"

using namespace mlir;

namespace recurc::plan {
namespace {

/// A region of one block, which may be empty.
ParseResult parseBody(OpAsmParser &parser, Region &region) {
  if (parser.parseRegion(region))
    return failure();
  if (region.empty())
    region.emplaceBlock();
  return success();
}

void printBody(OpAsmPrinter &printer, Operation *, Region &region) { printer.printRegion(region); }

/// As in ["H" / 4, "T", 128].
ParseResult parseCounts(OpAsmParser &parser, ArrayAttr &counts) {
  SmallVector<Attribute> parsed;
  auto parseOne = [&]() -> ParseResult {
    SMLoc start = parser.getCurrentLocation();
    std::string size;
    int64_t divisor = 1;
    bool isFixed = failed(parser.parseOptionalString(&size));
    if ((isFixed || succeeded(parser.parseOptionalSlash())) && parser.parseInteger(divisor))
      return failure();
    parsed.push_back(parser.getChecked<CountAttr>(start, parser.getContext(), size, divisor));
    return success(static_cast<bool>(parsed.back()));
  };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, parseOne))
    return failure();
  counts = parser.getBuilder().getArrayAttr(parsed);
  return success();
}

void printCounts(OpAsmPrinter &printer, Operation *, ArrayAttr counts) {
  printer << "[";
  llvm::interleaveComma(counts.getAsRange<CountAttr>(), printer, [&](CountAttr count) {
    if (count.getSize().empty()) {
      printer << count.getDivisor();
      return;
    }
    printer.printString(count.getSize());
    if (count.getDivisor() != 1)
      printer << " / " << count.getDivisor();
  });
  printer << "]";
}

rec::FuncOp functionIn(Block *body) {
  return body->empty() ? rec::FuncOp() : dyn_cast<rec::FuncOp>(body->front());
}

} // namespace
} // namespace recurc::plan

#include "dialect/plan/PlanDialect.cpp.inc"
#include "dialect/plan/PlanEnums.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "dialect/plan/PlanAttrs.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "dialect/plan/PlanTypes.cpp.inc"
#define GET_OP_CLASSES
#include "dialect/plan/PlanOps.cpp.inc"

namespace recurc::plan {

void PlanDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "dialect/plan/PlanAttrs.cpp.inc"
      >();
  addTypes<BufferType>();
  addOperations<
#define GET_OP_LIST
#include "dialect/plan/PlanOps.cpp.inc"
      >();
}

bool writesCallersTensor(Operation *op) {
  auto check = [](rec::OutputOp output) {
    return isBufferName(output.getName()) ? WalkResult::advance() : WalkResult::interrupt();
  };
  return op->walk(check).wasInterrupted();
}

BufferOp findBuffer(ValueRange buffers, StringRef name) {
  for (Value value : buffers)
    if (auto buffer = value.getDefiningOp<BufferOp>(); buffer && buffer.getName() == name)
      return buffer;
  return {};
}

SmallVector<BufferOp> findBuffers(Operation *op, StringRef prefix) {
  SmallVector<BufferOp> found;
  if (auto stage = op->getParentOfType<StageOp>())
    for (Value operand : stage->getOperands())
      if (auto buffer = operand.getDefiningOp<BufferOp>(); buffer.getName().starts_with(prefix))
        found.push_back(buffer);
  return found;
}

bool scalesOperands(rec::FuncOp func) {
  PrecisionAttr precision = precisionOf(func);
  return precision && precision.getOperand().isF16() && !func->hasAttr(kWatchedAttribute);
}

OptionsAttr optionsOf(Operation *op) {
  Operation *module = isa<ModuleOp>(op) ? op : op->getParentOfType<ModuleOp>();
  if (auto given = module->getAttrOfType<OptionsAttr>(kOptionsAttribute))
    return given;
  return OptionsAttr::get(op->getContext(), /*backward=*/false, FormRequest::Auto, /*chunk=*/0,
                          SplitRequest::Never, /*tf32=*/false, /*narrow=*/false, /*f64=*/false,
                          /*strip=*/1);
}

Work Work::of(rec::FuncOp func) {
  auto work = func->getAttrOfType<WorkAttr>(kWorkAttribute);
  if (!work)
    return {};
  return {work.getReverse(),   work.getSpan(),         work.getParallel(),
          work.getOverSpans(), work.getOverSegments(), work.getReplayed(),
          work.getRows(),      work.getTwoParts(),     work.getMirrored()};
}

void Work::applyTo(rec::FuncOp func) const {
  func->setAttr(kWorkAttribute, WorkAttr::get(func.getContext(), reverse, span, parallel, overSpans,
                                              overSegments, replayed, rows, twoParts, mirrored));
}

bool isChunkMap(rec::FuncOp func) {
  return Work::of(func).parallel && isa<chunk::LoopOp>(rec::findRecurrence(func));
}

void BufferOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  std::string name = getName().str();
  std::erase(name, '~');
  bool isNumber = name.empty() || llvm::isDigit(name.front());
  setName(getResult(), isNumber ? "buffer" + name : name);
}

rec::FuncOp StageOp::getFunction() { return functionIn(getBody()); }
rec::FuncOp VariantOp::getFunction() { return functionIn(getBody()); }

StageOp StageOp::getNextStage() {
  Operation *next = (*this)->getNextNode();
  while (next != nullptr && !isa<StageOp>(next))
    next = next->getNextNode();
  return cast_if_present<StageOp>(next);
}

bool StageOp::needsGradients() {
  llvm::SetVector<StageOp> sources;
  sources.insert(*this);
  for (size_t i = 0; i < sources.size(); ++i) {
    StageOp stage = sources[i];
    WalkResult search = stage.walk([](rec::InputOp input) {
      bool isGiven = input.getName().starts_with(kGradientPrefix) && !isBufferName(input.getName());
      return isGiven ? WalkResult::interrupt() : WalkResult::advance();
    });
    if (search.wasInterrupted())
      return true;
    for (Value buffer : stage.getReads())
      for (Operation *user : buffer.getUsers())
        if (auto writer = dyn_cast<StageOp>(user);
            writer && llvm::is_contained(writer.getWrites(), buffer))
          sources.insert(writer);
  }
  return false;
}

Operation *KernelOp::findFunction() {
  auto module = (*this)->getParentOfType<ModuleOp>();
  Operation *table = module;
  for (auto kernels : module.getOps<gpu::GPUModuleOp>())
    table = kernels;
  return SymbolTable::lookupSymbolIn(table, getFunctionAttr());
}

} // namespace recurc::plan
