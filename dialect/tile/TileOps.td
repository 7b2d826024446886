include "mlir/IR/OpBase.td"
def Tile_Dialect : Dialect {
  let name = "tile";
  let cppNamespace = "::recurc::tile";
}
