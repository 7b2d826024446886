#ifndef RECURC_REC_BASE_TD
#define RECURC_REC_BASE_TD

include "mlir/IR/OpBase.td"

// The operands, results and syntax that `rec.scan` and `chunk.loop` share.
class Rec_LoopOp<Dialect dialect, string mnemonic>
    : Op<dialect, mnemonic, [RecursiveMemoryEffects, SingleBlock]> {
  let results = (outs Variadic<F32>:$results);
  let regions = (region SizedRegion<1>:$region);
  let hasCustomAssemblyFormat = 1;
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    ::mlir::ValueRange getStates() { return getBody()->getArguments(); }
    ::mlir::ValueRange getNextStates() {
      return getBody()->back().getOperands().take_front(getInits().size());
    }
    ::mlir::ValueRange getYieldedOutputs() {
      return getBody()->back().getOperands().drop_front(getInits().size());
    }
    ::mlir::ValueRange getFinalStates() { return getResults().take_front(getInits().size()); }
    ::mlir::ValueRange getOutputs() { return getResults().drop_front(getInits().size()); }
  }];
}

#endif
