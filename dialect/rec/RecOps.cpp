#include "dialect/rec/RecOps.h"

#include "dialect/rec/Syntax.h"

#include "dialect/rec/RecDialect.cpp.inc"
#include "dialect/rec/RecEnums.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "dialect/rec/RecAttrs.cpp.inc"
#define GET_OP_CLASSES
#include "dialect/rec/RecOps.cpp.inc"

void recurc::rec::RecDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "dialect/rec/RecAttrs.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "dialect/rec/RecOps.cpp.inc"
      >();
}

recurc::rec::Stage recurc::rec::Stage::of(FuncOp func) {
  StageAttr x = func.getStageAttr();
  return x ? Stage{x.getReverse(), x.getSpan(), x.getParallel(), x.getOverSpans(), x.getReplayed(),
                   x.getStrip(),   x.getRows(), x.getNarrow(),   x.getSplit()}
           : Stage();
}

void recurc::rec::Stage::applyTo(FuncOp func) const {
  func.setStageAttr(StageAttr::get(func.getContext(), reverse, span, parallel, overSpans, replayed,
                                   strip, rows, narrow, split));
}
