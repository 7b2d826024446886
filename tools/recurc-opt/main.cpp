// Runs single passes on IR of any level, for tests and for debugging.
#include "lowering/Registration.h"

#include "mlir/Tools/mlir-opt/MlirOptMain.h"

int main(int argc, char **argv) {
  mlir::DialectRegistry registry;
  recurc::registerDialects(registry);
  recurc::registerPasses();
  return mlir::asMainReturnCode(mlir::MlirOptMain(argc, argv, "recurc pass driver\n", registry));
}
