#pragma once

#include "dialect/rec/RecOps.h"

#include "dialect/chunk/ChunkDialect.h.inc"
#include "dialect/chunk/ChunkEnums.h.inc"

#define GET_OP_CLASSES
#include "dialect/chunk/ChunkOps.h.inc"
