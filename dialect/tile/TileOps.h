#pragma once
#include "mlir/IR/Dialect.h"
#include "dialect/tile/TileDialect.h.inc"
