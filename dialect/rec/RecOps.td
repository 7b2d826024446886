#ifndef RECURC_REC_OPS_TD
#define RECURC_REC_OPS_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/Interfaces/SideEffectInterfaces.td"
include "dialect/rec/RecBase.td"

def Rec_Dialect : Dialect {
  let name = "rec";
  let cppNamespace = "::recurc::rec";
  let summary = "A recurrence, one token at a time";
  let description = [{
    A spec is written in index notation. Each value is an `f32` that is indexed by named axes, and
    an `arith` or `math` op has the axes of all its operands together, so nothing is broadcast by
    hand: `k[K] * u[V]` is the outer product `[K, V]`. `B` is the batch and `T` is time.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::math::MathDialect"];
  let useDefaultAttributePrinterParser = 1;
}

def Rec_DimAttr : AttrDef<Rec_Dialect, "Dim"> {
  let mnemonic = "dim";
  let summary = "One axis of a tensor";
  let description = [{
    | Form | Meaning |
    |---|---|
    | `K` | the axis `K` |
    | `K?` | may have length 1, or be left out when it is last |
    | `H/G` | has `G` entries, a divisor of the head count `H`; head h reads entry ⌊hG/H⌋ |
    | `B...` | any number of leading axes, which act as one batch axis |
    | `V/16` | in a stage only: one entry for each block of 16; for `B` and `T`, for each span of tokens |
    | `T at 1`, `K at 64`, `M at first 2`, `T at last 0` | in a stage only: the entry at that distance from the current, first or last one |
  }];
  let parameters = (ins StringRefParameter<>:$axis, StringRefParameter<>:$group,
                        "bool":$optional, "bool":$variadic, "int":$block, "Pick":$pick);
  let hasCustomAssemblyFormat = 1;
  let extraClassDeclaration = [{
    static DimAttr plain(::mlir::MLIRContext *context, ::llvm::StringRef axis, int block = 0) {
      return get(context, axis, "", false, false, block, {});
    }
    DimAttr picking(Pick pick) const {
      return get(getContext(), getAxis(), getGroup(), false, getVariadic(), getBlock(), pick);
    }
  }];
}
def Rec_Dims : TypedArrayAttrBase<Rec_DimAttr, "axes of a tensor">;

def Rec_BindingAttr : AttrDef<Rec_Dialect, "Binding"> {
  let mnemonic = "binding";
  let summary = "What specialization knows about a tensor";
  let description = [{
    Its storage type, the axis with unit stride, the alignment in bytes of its address and other
    strides, and whether a tensor map can describe it.
  }];
  let parameters = (ins "::mlir::Type":$dtype, StringRefParameter<>:$unitAxis, "int":$alignment,
                        "bool":$mappable);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
}

def Rec_Reduction : I32EnumAttr<"Reduction", "how to combine values", [
    I32EnumAttrCase<"Sum", 0, "sum">, I32EnumAttrCase<"Max", 1, "max">,
    I32EnumAttrCase<"Min", 2, "min">]> {
  let cppNamespace = "::recurc::rec";
}

def Rec_Anchor : I32EnumAttr<"Anchor", "where an entry is counted from", [
    I32EnumAttrCase<"Current", 0, "current">, I32EnumAttrCase<"First", 1, "first">,
    I32EnumAttrCase<"Last", 2, "last">, I32EnumAttrCase<"Span", 3, "span">]> {
  let cppNamespace = "::recurc::rec";
}

def Rec_Sample : I32EnumAttr<"Sample", "how to draw random values", [
    I32EnumAttrCase<"Normal", 0, "normal">, I32EnumAttrCase<"Unit", 1, "unit">,
    I32EnumAttrCase<"Gate", 2, "gate">, I32EnumAttrCase<"LogDecay", 3, "log_decay">,
    I32EnumAttrCase<"Negative", 4, "negative">, I32EnumAttrCase<"Small", 5, "small">]> {
  let cppNamespace = "::recurc::rec";
}

class Rec_Op<string mnemonic, list<Trait> traits = []> : Op<Rec_Dialect, mnemonic, traits>;

def Rec_FuncOp : Rec_Op<"func", [IsolatedFromAbove, NoTerminator, SingleBlock, NoRegionArguments]> {
  let summary = "An operator";
  let description = [{
    Declares the axis of independent heads or channels, and the feature axes, each with the size
    that `check`, `bench` and `explain` use by default. Kernels are specialized on feature sizes.
    `fixed` allows no other feature sizes. `packed` gives the type of `cu_seqlens` after
    specialization.

    The compiler also uses this op for the *stages* of a plan, each of which becomes one kernel. In a
    stage, an output without `T` whose value has `T` is the sum over tokens, and a sum along an axis
    that the output lists in blocks covers only one block. With `strip`, a kernel takes that many heads
    at once, and a grouped input is the same for all of them.

    ```mlir
    rec.func @gla heads(H = 16) features(K = 128, V = 128) { ... }
    ```
  }];
  let arguments = (ins StrAttr:$name, StrAttr:$headAxis, I64Attr:$headSize,
                       StrArrayAttr:$featureAxes, DenseI64ArrayAttr:$featureSizes,
                       UnitAttr:$fixed, OptionalAttr<TypeAttr>:$packed,
                       DefaultValuedOptionalAttr<I32Attr, "1">:$strip);
  let regions = (region SizedRegion<1>:$region);
  let hasCustomAssemblyFormat = 1;
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    /// Whether the compiler has made it, so that it may use what a spec cannot.
    bool isStage();
    int stripHeads() { return static_cast<int>(getStrip()); }
  }];
}

def Rec_InputOp : Rec_Op<"input", [HasParent<"FuncOp">]> {
  let summary = "A tensor that the caller gives";
  let description = [{
    `or [...] when "option"` is the shape under a boolean option. With `default`, the tensor is
    optional and that number stands in for it. `as` is the storage type that the command line uses
    for it, whatever `--dtype` says. `random` says how `check` and `bench` draw it.

    ```mlir
    %g = rec.input "g" [B, T, H/Hg, K?] as f32 random log_decay
    %state = rec.input "state" [B, H, K, V] default 0.0 as f32
    ```
  }];
  let arguments = (ins StrAttr:$name, Rec_Dims:$dims, OptionalAttr<Rec_Dims>:$alternateDims,
                       OptionalAttr<StrAttr>:$alternateOption, OptionalAttr<F64Attr>:$fallback,
                       OptionalAttr<TypeAttr>:$storage, OptionalAttr<Rec_Sample>:$sample,
                       OptionalAttr<Rec_BindingAttr>:$binding);
  let results = (outs F32:$result);
  let assemblyFormat = [{
    $name custom<Dims>($dims) (`or` custom<Dims>($alternateDims)^ `when` $alternateOption)?
    oilist(`default` custom<Number>($fallback) | `as` $storage | `random` $sample
           | `bound` $binding) attr-dict
  }];
}

def Rec_OutputOp : Rec_Op<"output", [HasParent<"FuncOp">]> {
  let summary = "A tensor that the operator writes";
  let description = [{
    The value is repeated along any listed axis that it lacks. Unless the caller chooses, it is
    stored `like` an input, or else as f32. With `if`, it exists only under that boolean option.

    ```mlir
    rec.output "out" [B, T, H, V] = %o like "v"
    ```
  }];
  let arguments = (ins F32:$value, StrAttr:$name, Rec_Dims:$dims,
                       OptionalAttr<Rec_Dims>:$alternateDims,
                       OptionalAttr<StrAttr>:$alternateOption, OptionalAttr<StrAttr>:$like,
                       OptionalAttr<StrAttr>:$enabledBy, OptionalAttr<Rec_BindingAttr>:$binding);
  let assemblyFormat = [{
    $name custom<Dims>($dims) (`or` custom<Dims>($alternateDims)^ `when` $alternateOption)?
    `=` $value oilist(`like` $like | `if` $enabledBy | `bound` $binding) attr-dict
  }];
}

def Rec_GivenOp : Rec_Op<"given", [Pure]> {
  let summary = "Whether the caller gave an optional input";
  let description = [{
    ```mlir
    %gated = rec.given %z
    %out = arith.select %gated, %product, %y : f32
    ```
  }];
  let arguments = (ins F32:$input);
  let results = (outs I1:$result);
  let assemblyFormat = "$input attr-dict";
}

def Rec_FlagOp : Rec_Op<"flag", [HasParent<"FuncOp">]> {
  let summary = "A boolean option";
  let description = [{
    ```mlir
    %activation = rec.flag "activation" default false
    ```
  }];
  let arguments = (ins StrAttr:$name, BoolAttr:$fallback);
  let results = (outs I1:$result);
  let assemblyFormat = "$name `default` $fallback attr-dict";
}

def Rec_OptionOp : Rec_Op<"option", [HasParent<"FuncOp">]> {
  let summary = "A numeric option";
  let description = [{
    The default is a number, `inf`, `-inf`, or a value without axes.

    ```mlir
    %limit = rec.option "limit" default inf
    %scale = rec.option "scale" default %rsqrt_k
    ```
  }];
  let arguments = (ins StrAttr:$name, Optional<F32>:$computed, OptionalAttr<F64Attr>:$fallback);
  let results = (outs F32:$result);
  let assemblyFormat = "$name `default` ($computed^) : (custom<Number>($fallback))? attr-dict";
}

def Rec_ConstantOp : Rec_Op<"constant", [Pure]> {
  let summary = "A number that keeps all its digits in the f64 reference";
  let description = [{
    ```mlir
    %pi = rec.constant 3.141592653589793
    ```
  }];
  let arguments = (ins F64Attr:$value);
  let results = (outs F32:$result);
  let assemblyFormat = "custom<Number>($value) attr-dict";
}

def Rec_SizeOp : Rec_Op<"size", [Pure]> {
  let summary = "The size of a feature axis, as a number";
  let description = [{
    ```mlir
    %width = rec.size K
    ```
  }];
  let arguments = (ins StrAttr:$axis);
  let results = (outs F32:$result);
  let assemblyFormat = "custom<Axis>($axis) attr-dict";
}

def Rec_ScanOp : Rec_LoopOp<Rec_Dialect, "scan"> {
  let summary = "A step, applied to each token in turn";
  let description = [{
    Each state lists its feature axes and its initial value; every head of every sequence has its
    own. In the region, a value with the axis `T` stands for the current token. The region yields
    the next states, then the token's outputs. The results are the final states, then the outputs.

    ```mlir
    %final, %out = rec.scan (%S : [K, V] = %state) {
      %kv = rec.outer %k, %v
      %next = arith.addf %S, %kv : f32
      %o = rec.contract %q, %next over K
      rec.yield %next, %o
    }
    ```
  }];
  let arguments = (ins Variadic<F32>:$inits, ArrayAttr:$stateAxes);
}

def Rec_YieldOp : Rec_Op<"yield", [Pure, Terminator]> {
  let summary = "Ends a step with the next states, then the outputs";
  let arguments = (ins Variadic<F32>:$values);
  let assemblyFormat = "$values attr-dict";
}

def Rec_ConvOp : Rec_Op<"conv", [Pure, HasParent<"FuncOp">]> {
  let summary = "A causal depthwise convolution";
  let description = [{
    y[t] = Σ_j weight[j] x[t − W + 1 + j], where W is the size of the axis after `over`. Inputs
    before the start come from `state`, oldest first along the `history` axis, whose size is W − 1
    or W; of W columns, the first is never read. The first result is the state after the last token.

    ```mlir
    %final, %y = rec.conv %x, %weight, %state over W history S
    ```
  }];
  let arguments = (ins F32:$input, F32:$weight, F32:$state, StrAttr:$tapAxis,
                       StrAttr:$historyAxis);
  let results = (outs F32:$finalState, F32:$output);
  let assemblyFormat = [{
    $input `,` $weight `,` $state `over` custom<Axis>($tapAxis)
    `history` custom<Axis>($historyAxis) attr-dict
  }];
}

def Rec_ConvAdjointOp : Rec_Op<"conv_adjoint", [Pure, HasParent<"FuncOp">]> {
  let summary = "In a stage only: takes the gradients of a `rec.conv`'s results to its operands";
  let description = [{ The weight's gradient is left as one term for each token. }];
  let arguments = (ins F32:$output, F32:$ofFinalState, F32:$ofOutput);
  let results = (outs F32:$ofInput, F32:$ofWeight, F32:$ofState);
  let assemblyFormat = "$output `given` $ofFinalState `,` $ofOutput attr-dict";
}

def Rec_ContractOp : Rec_Op<"contract", [Pure]> {
  let summary = "Σ lhs · rhs along an axis";
  let description = [{
    The axis is a feature axis or, in a `chunk.loop`, `T`.

    ```mlir
    %recalled = rec.contract %k, %S over K
    ```
  }];
  let arguments = (ins F32:$lhs, F32:$rhs, StrAttr:$axis);
  let results = (outs F32:$result);
  let assemblyFormat = "$lhs `,` $rhs `over` custom<Axis>($axis) attr-dict";
}

def Rec_ReduceOp : Rec_Op<"reduce", [Pure]> {
  let summary = "The sum, maximum or minimum along a feature axis";
  let description = [{
    ```mlir
    %largest = rec.reduce max %k over K
    ```
  }];
  let arguments = (ins Rec_Reduction:$kind, F32:$input, StrAttr:$axis);
  let results = (outs F32:$result);
  let assemblyFormat = "$kind $input `over` custom<Axis>($axis) attr-dict";
}

def Rec_OuterOp : Rec_Op<"outer", [Pure]> {
  let summary = "The product of two values that share no feature axis";
  let description = [{
    ```mlir
    %write = rec.outer %k, %u
    ```
  }];
  let arguments = (ins F32:$lhs, F32:$rhs);
  let results = (outs F32:$result);
  let assemblyFormat = "$lhs `,` $rhs attr-dict";
}

def Rec_IndexOp : Rec_Op<"index", [Pure]> {
  let summary = "0, 1, 2, ... along a feature axis";
  let description = [{
    ```mlir
    %position = rec.index K
    ```
  }];
  let arguments = (ins StrAttr:$along);
  let results = (outs F32:$result);
  let assemblyFormat = "custom<Axis>($along) attr-dict";
}

def Rec_PartnerOp : Rec_Op<"partner", [Pure]> {
  let summary = "Swaps entries 2r and 2r + 1 along a feature axis of even size";
  let description = [{
    ```mlir
    %swapped = rec.partner %k along N
    ```
  }];
  let arguments = (ins F32:$input, StrAttr:$along);
  let results = (outs F32:$result);
  let assemblyFormat = "$input `along` custom<Axis>($along) attr-dict";
}

def Rec_RotateOp : Rec_Op<"rotate", [Pure]> {
  let summary = "Turns each pair of entries by an angle";
  let description = [{
    The pair (x[2r], x[2r + 1]) along the first axis turns by angle[r] along the second. Entries past
    the last pair stay as they are. With `back`, it turns the other way.

    ```mlir
    %turned = rec.rotate %k along N by %phase along R
    ```
  }];
  let arguments = (ins F32:$input, StrAttr:$along, F32:$angle, StrAttr:$angleAxis, UnitAttr:$back);
  let results = (outs F32:$result);
  let assemblyFormat = [{
    $input `along` custom<Axis>($along) `by` $angle `along` custom<Axis>($angleAxis)
    (`back` $back^)? attr-dict
  }];
}

def Rec_WrapOp : Rec_Op<"wrap", [Pure]> {
  let summary = "x − period ⌊x / period⌋, whose derivative is 1";
  let description = [{
    A state that is added to and then wrapped is still a running sum, and is computed in parallel.

    ```mlir
    %phase = rec.wrap %unwrapped by 6.283185307179586
    ```
  }];
  let arguments = (ins F32:$input, F64Attr:$period);
  let results = (outs F32:$result);
  let assemblyFormat = "$input `by` custom<Number>($period) attr-dict";
}

def Rec_TwistOp : Rec_Op<"twist", [Pure]> {
  let summary = "In a stage only: x[2r] y[2r + 1] − x[2r + 1] y[2r], the gradient of an angle";
  let arguments = (ins F32:$lhs, F32:$rhs, StrAttr:$along, StrAttr:$angleAxis);
  let results = (outs F32:$result);
  let assemblyFormat = [{
    $lhs `,` $rhs `along` custom<Axis>($along) `to` custom<Axis>($angleAxis) attr-dict
  }];
}

def Rec_GatherOp : Rec_Op<"gather", [Pure]> {
  let summary = "In a stage only: y[i] = x[position[i]], or 0 where x has no such entry";
  let description = [{
    The input is a vector along the named axis. The positions are whole numbers along another, and are
    computed from `rec.index` and constants alone.

    ```mlir
    %second_half = rec.gather %x along K at %shifted_index
    ```
  }];
  let arguments = (ins F32:$input, StrAttr:$along, F32:$position);
  let results = (outs F32:$result);
  let assemblyFormat = "$input `along` custom<Axis>($along) `at` $position attr-dict";
}

class Rec_TokenOp<string mnemonic> : Rec_Op<mnemonic, [Pure]> {
  let results = (outs F32:$result);
  let extraClassDeclaration = [{
    Pick getPick() { return {getAnchor(), static_cast<int>(getDistanceAttr().getInt())}; }
  }];
}
def Rec_AtOp : Rec_TokenOp<"at"> {
  let summary = "Only for the compiler: a value at another token, or `fallback` if there is none";
  let arguments = (ins Rec_Anchor:$anchor, I32Attr:$distance, F32:$input, F32:$fallback);
  let assemblyFormat = "$anchor $distance `of` $input `or` $fallback attr-dict";
}
def Rec_HasTokenOp : Rec_TokenOp<"has_token"> {
  let summary = "In a stage only: 1 if the sequence has that token, and otherwise 0";
  let arguments = (ins Rec_Anchor:$anchor, I32Attr:$distance);
  let assemblyFormat = "$anchor $distance attr-dict";
}

def Rec_ShiftOp : Rec_Op<"shift", [Pure]> {
  let summary = "Only for the compiler: y[i] = x[i + distance], which is any number past the ends";
  let description = [{
    Its input is computed from tensors by elementwise ops. A stage reads those at the other entries.
  }];
  let arguments = (ins F32:$input, StrAttr:$along, SI32Attr:$distance);
  let results = (outs F32:$result);
  let assemblyFormat = "$input `along` custom<Axis>($along) `by` $distance attr-dict";
}

def Rec_RunningOp : Rec_Op<"running", [Pure]> {
  let summary = "Only for the compiler: the state of s ← factor ⊙ s + term, before each token and at the end";
  let arguments = (ins F32:$init, F32:$term, Optional<F32>:$factor, StrArrayAttr:$stateAxes,
                       UnitAttr:$reverse);
  let results = (outs F32:$current, F32:$final);
  let assemblyFormat = "$term `from` $init (`decay` $factor^)? attr-dict";
}

def Rec_ApplyOp : Rec_Op<"apply", [Pure]> {
  let summary = "In a stage only: y[i] = Σ_j matrix[i, j] x[j], where x and y share an axis";
  let description = [{ The matrix is an input, whose columns lie along a second axis of that size. }];
  let arguments = (ins F32:$matrix, F32:$input, StrAttr:$along, StrAttr:$axis);
  let results = (outs F32:$result);
  let assemblyFormat = [{
    $matrix `,` $input `along` custom<Axis>($along) `over` custom<Axis>($axis) attr-dict
  }];
}

def Rec_TotalOp : Rec_Op<"total", [Pure, HasParent<"FuncOp">]> {
  let summary = "In a stage only: adds inputs up, over the spans and heads that the output lacks";
  let arguments = (ins Variadic<F32>:$parts);
  let results = (outs F32:$result);
  let assemblyFormat = "$parts attr-dict";
}

class Rec_ActivationOp<string mnemonic, string formula> : Rec_Op<mnemonic, [Pure]> {
  let summary = formula;
  let arguments = (ins F32:$input);
  let results = (outs F32:$result);
  let assemblyFormat = "$input attr-dict";
}
def Rec_DetachOp : Rec_ActivationOp<"detach", "x, through which no gradient flows">;
def Rec_SigmoidOp : Rec_ActivationOp<"sigmoid", "1 / (1 + exp(−x))">;
def Rec_SiluOp : Rec_ActivationOp<"silu", "x / (1 + exp(−x))">;
def Rec_SoftplusOp : Rec_ActivationOp<"softplus", "log(1 + exp(x)), without overflow">;
def Rec_TangentOp : Rec_ActivationOp<"tangent", "0, with the derivative 1 even at infinite x">;

#endif
