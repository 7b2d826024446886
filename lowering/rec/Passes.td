#ifndef RECURC_REC_PASSES_TD
#define RECURC_REC_PASSES_TD

include "lowering/support/StagePass.td"

def RecSpecialize : StagePass<"rec-specialize"> {
  let summary = "Fix a spec's sizes, options and tensors";
  let description = [{
    Applies the module's `plan.signature`. Flags, options and sizes become constants, an optional input
    that is absent becomes its default, an output that is not wanted is removed, and every other tensor
    gets its binding. For a backward pass, an output stays if its gradient is given.
  }];
}

def RecNormalize : StagePass<"rec-normalize"> {
  let summary = "Bring functions to the normal form";
  let description = [{
    Expands shorthand such as `rec.sigmoid`, decides constant conditions, and removes repeated and unused
    ops. Every op with the axis T moves into the loop, and every op that is the same for all tokens moves
    out. Only exact arithmetic is folded, since any other would round to f32 what the f64 reference
    computes exactly.

    The later passes take the normal form, and leave it.
  }];
}

def RecConvToScan : StagePass<"rec-conv-to-scan"> {
  let summary = "Write a convolution as a scan";
  let description = [{
    In a serial form, a `rec.conv` becomes a scan with one state for each column of its history. That
    serves the backward passes that `rec.conv_adjoint` cannot express.
  }];
}

def RecFindGathers : StagePass<"rec-find-gathers"> {
  let summary = "Turn the sums over masks that only move entries into gathers";
  let description = [{
    Slices, joins and reshapes of computed vectors are written as sums over masks of `rec.index`. Where such
    a mask lets at most one term through to each result, the sum becomes a `rec.gather`. The f64 reference
    keeps its sums, and so checks this pass.
  }];
}

def RecUnrollRanks : StagePass<"rec-unroll-ranks"> {
  let summary = "Repeat a step for each entry of a small axis";
  let description = [{
    A write of rank M to a matrix state is M outer products, and M queries are M reads. In a chunked form,
    an axis of at most 8 entries that only numbers those is removed. Each copy of a tensor picks one entry
    along it, as in `[B, T, H, M at first 1, K]`.
  }];
}

def RecSplitExponents : StagePass<"rec-split-exponents"> {
  let summary = "In a chunked form, write the exponential of a sum of two vectors as an outer product";
  let description = [{
    `exp(a[K] + b[V])` becomes `exp(a + m) exp(b − m)`, where the maximum `m` of `b` keeps both in range.
  }];
}

#endif
