// Runs single passes on IR of any level, for tests and for debugging.
#include "lowering/pipeline/Pipeline.h"
#include "lowering/pipeline/Registration.h"

#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "mlir/Transforms/Passes.h"

using namespace mlir;

int main(int argc, char **argv) {
  DialectRegistry registry;
  recurc::registerDialects(registry);
  recurc::registerPasses();
  registerCanonicalizerPass();
  registerCSEPass();
  return asMainReturnCode(MlirOptMain(argc, argv, "recurc pass driver\n", registry));
}
