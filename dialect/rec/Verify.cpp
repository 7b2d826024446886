#include "dialect/chunk/ChunkOps.h"

using namespace mlir;

LogicalResult recurc::rec::FuncOp::verifyRegions() { return success(); }
LogicalResult recurc::rec::ScanOp::verifyRegions() { return success(); }
LogicalResult recurc::chunk::LoopOp::verifyRegions() { return success(); }
