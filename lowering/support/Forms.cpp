#include "lowering/support/Forms.h"

using namespace mlir;

namespace recurc {
namespace {

plan::FormOp formOf(Operation *op) {
  return isa<plan::FormOp>(op) ? cast<plan::FormOp>(op) : op->getParentOfType<plan::FormOp>();
}

} // namespace

LogicalResult forEachFunction(ModuleOp module, function_ref<LogicalResult(rec::FuncOp)> visit) {
  SmallVector<std::pair<rec::FuncOp, plan::FormOp>> functions;
  module.walk<WalkOrder::PreOrder>([&](Operation *op) {
    if (auto func = dyn_cast<rec::FuncOp>(op))
      functions.emplace_back(func, formOf(func));
    return isa<rec::FuncOp, gpu::GPUModuleOp>(op) ? WalkResult::skip() : WalkResult::advance();
  });
  auto isBlocked = [](plan::FormOp form) { return form && form.getObstacle(); };
  for (auto [func, form] : functions)
    if (!isBlocked(form) && failed(visit(func)))
      return failure();
  for (auto [func, form] : functions)
    if (isBlocked(form))
      form.getBody()->clear();
  return success();
}

bool isInForm(rec::FuncOp func, plan::FormKind kind) {
  plan::FormOp form = formOf(func);
  return form ? form.getKind() == kind : isa<ModuleOp>(func->getParentOp());
}

bool awaitsGradients(rec::FuncOp func) {
  auto recurrence = func->getParentOfType<plan::RecurrenceOp>();
  return recurrence && recurrence.getGradients() && !func->getParentOfType<plan::StageOp>();
}

bool requiresChunks(plan::RecurrenceOp recurrence) {
  plan::OptionsAttr options = plan::optionsOf(recurrence);
  return !recurrence.getMinor() &&
         (options.getForm() == plan::FormRequest::Chunked || options.getChunk() != 0);
}

LogicalResult blockForm(Operation *op, const Obstacle &obstacle) {
  if (plan::FormOp form = formOf(op)) {
    form.setObstacle(obstacle.reason);
    form.setObstacleLocationAttr(obstacle.location);
    return success();
  }
  if (op->getParentOfType<plan::ProgramOp>())
    return emitError(obstacle.location, obstacle.reason) << "; start again from the spec";
  emitRemark(obstacle.location, obstacle.reason);
  return success();
}

void addRemark(Operation *op, Location location, const Twine &text) {
  auto place = op->getParentOfType<ModuleOp>().getLoc()->findInstanceOf<FileLineColLoc>();
  std::string file = place ? place.getFilename().str() : "";
  addLocatedRemark(
      op, StringAttr::get(op->getContext(), located(location, file, ("remark: " + text).str())));
}

void addLocatedRemark(Operation *op, StringAttr remark) {
  Operation *holder = op->getParentOfType<ModuleOp>();
  StringRef name = plan::kRemarksAttribute;
  if (plan::FormOp form = formOf(op)) {
    holder = form;
    name = form.getRemarksAttrName();
  }
  SmallVector<Attribute> remarks;
  if (auto earlier = holder->getAttrOfType<ArrayAttr>(name))
    llvm::append_range(remarks, earlier);
  if (!llvm::is_contained(remarks, remark))
    remarks.push_back(remark);
  holder->setAttr(name, ArrayAttr::get(op->getContext(), remarks));
}

} // namespace recurc
