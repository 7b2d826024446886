#include "dialect/chunk/ChunkOps.h"

#include "dialect/chunk/Rules.h"
#include "dialect/rec/Syntax.h"

using namespace mlir;
// The generated parsers and printers call parseAxis and printAxis.
using namespace recurc::rec;

#include "dialect/chunk/ChunkDialect.cpp.inc"
#include "dialect/chunk/ChunkEnums.cpp.inc"
#define GET_OP_CLASSES
#include "dialect/chunk/ChunkOps.cpp.inc"

namespace recurc::chunk {

void ChunkDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "dialect/chunk/ChunkOps.cpp.inc"
      >();
  addInterfaces<Rules>();
}

ParseResult LoopOp::parse(OpAsmParser &parser, OperationState &result) {
  return rec::parseLoop(parser, result);
}

void LoopOp::print(OpAsmPrinter &printer) { rec::printLoop(printer, *this, getStateAxes()); }

} // namespace recurc::chunk
