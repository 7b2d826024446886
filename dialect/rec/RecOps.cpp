#include "dialect/rec/RecOps.h"

#include "dialect/rec/Syntax.h"

#include "dialect/rec/RecDialect.cpp.inc"
#include "dialect/rec/RecEnums.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "dialect/rec/RecAttrs.cpp.inc"
#define GET_OP_CLASSES
#include "dialect/rec/RecOps.cpp.inc"

namespace recurc::rec {
namespace {

/// Prints each binding once, under a name such as #bf16_along_K.
struct Aliases : mlir::OpAsmDialectInterface {
  using OpAsmDialectInterface::OpAsmDialectInterface;

  AliasResult getAlias(mlir::Attribute attribute, llvm::raw_ostream &name) const override {
    auto binding = mlir::dyn_cast<BindingAttr>(attribute);
    if (!binding)
      return AliasResult::NoAlias;
    name << binding.getDtype();
    if (!binding.getUnitAxis().empty())
      name << "_along_" << binding.getUnitAxis();
    return AliasResult::FinalAlias;
  }
};

} // namespace

void RecDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "dialect/rec/RecAttrs.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "dialect/rec/RecOps.cpp.inc"
      >();
  addInterfaces<Aliases>();
}

bool FuncOp::isStage() {
  mlir::Operation *parent = (*this)->getParentOp();
  return (parent != nullptr && !mlir::isa<mlir::ModuleOp>(parent)) ||
         (*this)->hasAttr(kWorkAttribute);
}

} // namespace recurc::rec
