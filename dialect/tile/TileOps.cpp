#include "dialect/tile/TileOps.h"
#include "dialect/tile/TileDialect.cpp.inc"
void recurc::tile::TileDialect::initialize() {}
