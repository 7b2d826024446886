#ifndef RECURC_PLAN_ATTRS_TD
#define RECURC_PLAN_ATTRS_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"

def Plan_Dialect : Dialect {
  let name = "plan";
  let cppNamespace = "::recurc::plan";
  let summary = "A call as a sequence of kernels";
  let description = [{
    A plan says which kernels a call launches, which buffers pass between them, and how each kernel
    is scheduled. Its *stages* hold functions of `rec` or `chunk` until kernels replace them, and the
    launch plan that the runtime reads is exported from it. This level may change between releases:
    store specs, not plans.

    | Attribute | On | Written by | Meaning |
    |---|---|---|---|
    | `plan.signature` | the module | the caller | The sizes, options and tensors to specialize on. |
    | `plan.options` | the module | the caller | What to compile, and what the compiler may choose. |
    | `plan.remarks` | the module | `plan-choose-form` | Why a slower path was taken. |
    | `plan.indices` | a function | `rec-specialize` | The types of the call's integer tensors. |
    | `plan.decode` | a function | `rec-specialize` | Each sequence has only a few tokens. |
    | `plan.partial` | a function | `rec-specialize` | The call leaves out one of the spec's outputs of tokens, so its other pass may compute other values. |
    | `plan.listed` | a function | `plan-list-work` | Its blocks take their sequences in the order of the work list. |
    | `plan.cancels` | a function | `plan-create` or `plan-split-states` | It belongs to a backward pass with a running angle, so it keeps vectors in f32 and operands in two parts. |
    | `plan.narrow` | a function | the pass that makes it | Its results need only the accuracy of 16 bits, whatever the types of its outputs. |
    | `plan.segments` | a function | `plan-split-time` | Each segment of a sequence counts as a sequence. |
    | `plan.subtokens` | a function or a buffer | `plan-split-tokens` | So many of its tokens stand for each of the caller's. All buffers of such a function have them too. |
    | `plan.work` | a function | the pass that makes it | How its tokens are divided among blocks, and in which order they are taken. |
    | `plan.transposed` | a `rec.input` | `plan-split-time` | Its last two axes are swapped in memory. |
    | `plan.passed` | a `rec.input` | `plan-split-states` | Its gradient goes to the buffer of this name, with an entry for each sequence and head, for an earlier part to add its own to. |
    | `plan.added` | a map's `rec.output` | `plan-differentiate` | Each head of a strip adds to it in memory. |
    | `plan.watched` | a function | `plan-keep-f16-precision` | Its products take f16 without scaling it, and its kernel records the magnitudes of operands and results. |
    | `plan.sampled` | a watched function | `plan-keep-f16-precision` | An overflow is sure to reach a result, so a sample of each operand is enough. |
    | `plan.result` | a watched function's `rec.output` | `plan-keep-f16-precision` | It is a gradient, or a partial sum of one. Any other output only passes values between watched stages. |
    | `plan.repeated` | a function | `plan-differentiate`, `plan-keep-f16-precision`, `plan-repeat-selects` | It takes only the sequences whose number in the buffer of this name is not finite. A buffer without axes has one number for all. |
    | `plan.precision` | a function | `plan-assign-precision`, or for a careful map the pass that makes it | What its matrix products multiply. |
    | `plan.chunking` | a function | `plan-choose-chunk` | The length of its chunks, and the axis that warps divide. |
  }];
  let dependentDialects = ["::recurc::rec::RecDialect"];
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
  let hasOperationAttrVerify = 1;
}

class Plan_Enum<string name, string text, list<I32EnumAttrCase> cases>
    : I32EnumAttr<name, text, cases> {
  let cppNamespace = "::recurc::plan";
}

def Plan_FormKind : Plan_Enum<"FormKind", "how a recurrence takes its tokens", [
    I32EnumAttrCase<"Chunked", 0, "chunked">, I32EnumAttrCase<"Serial", 1, "serial">,
    I32EnumAttrCase<"Streaming", 2, "streaming">]>;
def Plan_FormRequest : Plan_Enum<"FormRequest", "the form that the caller asks for", [
    I32EnumAttrCase<"Auto", 0, "auto">, I32EnumAttrCase<"Serial", 1, "serial">,
    I32EnumAttrCase<"Chunked", 2, "chunked">, I32EnumAttrCase<"Decode", 3, "decode">]>;
def Plan_SplitRequest : Plan_Enum<"SplitRequest", "whether sequences are cut into segments", [
    I32EnumAttrCase<"Never", 0, "never">, I32EnumAttrCase<"Optional", 1, "optional">,
    I32EnumAttrCase<"Always", 2, "always">]>;
def Plan_ProgramKind : Plan_Enum<"ProgramKind", "when a program runs", [
    I32EnumAttrCase<"Whole", 0, "whole">, I32EnumAttrCase<"Segments", 1, "segments">,
    I32EnumAttrCase<"IndexCheck", 2, "index_check">, I32EnumAttrCase<"WorkList", 3, "work_list">]>;
def Plan_Supply : Plan_Enum<"Supply", "how a prepared chunk reaches the scan", [
    I32EnumAttrCase<"Ring", 0, "ring">, I32EnumAttrCase<"Copied", 1, "copied">,
    I32EnumAttrCase<"Direct", 2, "direct">]>;

class Plan_Attr<string name, string attrMnemonic, string text> : AttrDef<Plan_Dialect, name> {
  let mnemonic = attrMnemonic;
  let summary = text;
  let assemblyFormat = "`<` struct(params) `>`";
}
defvar Plan_Flag = DefaultValuedParameter<"bool", "false">;
class Plan_Int<string default> : DefaultValuedParameter<"int", default>;
class Plan_Dictionary : OptionalParameter<"::mlir::DictionaryAttr">;
class Plan_EnumParameter<string type, string default>
    : DefaultValuedParameter<"::recurc::plan::" # type, "::recurc::plan::" # type # "::" # default>;

//===--- What the caller asks for ---===//

def Plan_SignatureAttr : Plan_Attr<"Signature", "signature", "What a spec is specialized on"> {
  let description = [{
    | Field | Meaning |
    |---|---|
    | `features` | The size of each feature axis. One that is not listed keeps the spec's size. |
    | `options` | The flags and numbers that are set. |
    | `tensors` | A `#rec.binding` for each input that is given, and each result that is wanted. |
    | `dropped` | For a tensor, the optional axes that it lacks. |
    | `ungrouped` | The tensors whose heads may be grouped, but that have an entry for each head. |
    | `indices` | The type of each integer tensor that is given. |
  }];
  let parameters = (ins Plan_Dictionary<>:$features, Plan_Dictionary<>:$options,
                        Plan_Dictionary<>:$tensors, Plan_Dictionary<>:$dropped,
                        Plan_Dictionary<>:$ungrouped, Plan_Dictionary<>:$indices);
  let genVerifyDecl = 1;
}

def Plan_OptionsAttr : Plan_Attr<"Options", "options", "What to compile"> {
  let description = [{
    | Field | Meaning |
    |---|---|
    | `backward` | The call computes gradients instead of outputs. |
    | `form`, `chunk` | A form, and a length of chunks. With `auto` and 0 the compiler chooses. |
    | `split` | `optional` adds a program for segments where the step allows one. |
    | `tf32` | Products of f32 may round their operands to tf32. |
    | `narrow` | Products may take 16-bit inputs as they are, even with no 16-bit output of tokens. |
    | `f64` | All arithmetic is in f64. |
    | `strip` | A power of two that divides the size of every group of heads. |
  }];
  let parameters = (ins Plan_Flag:$backward, Plan_EnumParameter<"FormRequest", "Auto">:$form,
                        Plan_Int<"0">:$chunk, Plan_EnumParameter<"SplitRequest", "Never">:$split,
                        Plan_Flag:$tf32, Plan_Flag:$narrow, Plan_Flag:$f64, Plan_Int<"1">:$strip);
  let genVerifyDecl = 1;
}

//===--- What the passes decide ---===//

def Plan_WorkAttr : Plan_Attr<"Work", "work", "A stage's work list, and the order of its tokens"> {
  let description = [{
    Without this attribute, the work list has one item for each sequence, and a block takes an item's
    tokens from first to last.

    | Field | Meaning |
    |---|---|
    | `reverse` | The loop starts from the last token. |
    | `span` | Sequences are cut into spans of this many tokens. A final state that is written for each span is the state with which the loop enters that span. |
    | `parallel` | The work list has an item for each span, which is a sequence of its own. A `chunk.loop` then has no states, and takes a span as one chunk: it is a *map* over chunks. |
    | `overSpans` | The loop takes a step for each span of this many tokens, not for each token. |
    | `overSegments` | The loop takes a step for each segment of a sequence. |
    | `replayed` | So many of the first states run forwards, from the value that their span has in a tensor, while the rest run in reverse. |
    | `rows` | The state's axis that reads do not sum over. |
    | `twoParts` | The results go into a sum whose terms cancel, so each 16-bit operand is taken in two parts. |
    | `mirrored` | In this reverse `chunk.loop`, the tokens within a chunk are reversed too. What it writes for a span is the state with which it leaves the span. |
  }];
  let parameters = (ins Plan_Flag:$reverse, Plan_Int<"0">:$span, Plan_Flag:$parallel,
                        Plan_Int<"0">:$overSpans, Plan_Flag:$overSegments, Plan_Int<"0">:$replayed,
                        OptionalParameter<"::mlir::StringAttr">:$rows, Plan_Flag:$twoParts,
                        Plan_Flag:$mirrored);
  let genVerifyDecl = 1;
}

def Plan_PrecisionAttr : Plan_Attr<"Precision", "precision", "What a stage's products multiply"> {
  let description = [{
    `operand` is bf16, f16 or f32, and sums are always f32. With `twoParts`, each computed operand is
    the sum of two numbers of that type, which keeps 16 bits of its mantissa. With `tf32`, f32 operands may be
    rounded to tf32. With `careful`, which is only for a map in f32, zero times a NaN or an infinity
    is zero.
  }];
  let parameters = (ins "::mlir::Type":$operand, Plan_Flag:$twoParts, Plan_Flag:$tf32,
                        Plan_Flag:$careful);
  let genVerifyDecl = 1;
}

def Plan_ChunkingAttr : Plan_Attr<"Chunking", "chunking", "How a chunk loop is cut into tiles"> {
  let description = [{
    A chunk has `tokens` tokens. On a GPU, warps divide the state along the axis `rows`.
  }];
  let parameters = (ins "int":$tokens, OptionalParameter<"::mlir::StringAttr">:$rows);
  let genVerifyDecl = 1;
}

def Plan_ChunkedAttr : Plan_Attr<"Chunked", "chunked", "The schedule of a chunked kernel"> {
  let description = [{
    | Field | Meaning |
    |---|---|
    | `rows` | The rows of a head's state that one block carries, 16 in each scan warp. |
    | `heads` | The heads that one block takes. They share its copies of grouped keys and queries. |
    | `supply` | Prepared chunks come from other warps through a `ring`, or from an earlier kernel. They are then `copied` to shared memory, or read `direct` from device memory as f32. |
    | `prepares` | This is that earlier kernel. |
    | `slots` | The chunks that the ring has room for. |
    | `prepareWarps` | The warps that prepare chunks. |
    | `borrowedRegisters` | What each scan thread takes from the registers of the other roles. |
    | `tma` | Aligned inputs are loaded by TMA. |
    | `storeWarp` | One more warp sends the aligned outputs from their slot by TMA. |
    | `stacked` | Two readers of a state lie one above the other in a slot, and one product takes both. |
    | `staggered` | The runtime may cut each block's sequence into slabs, to fill its last wave. |
    | `clustered` | Two blocks of one head form a cluster. Each prepares every second chunk, for both. |
  }];
  let parameters = (ins "int":$rows, Plan_Int<"1">:$heads,
                        Plan_EnumParameter<"Supply", "Ring">:$supply,
                        Plan_Flag:$prepares, Plan_Int<"1">:$slots, Plan_Int<"1">:$prepareWarps,
                        Plan_Int<"0">:$borrowedRegisters, Plan_Flag:$tma, Plan_Flag:$storeWarp,
                        Plan_Flag:$stacked, Plan_Flag:$staggered, Plan_Flag:$clustered);
  let genVerifyDecl = 1;
}

def Plan_MapAttr : Plan_Attr<"Map", "map", "The schedule of a map over chunks"> {
  let description = [{
    | Field | Meaning |
    |---|---|
    | `panel` | The rows of the state that one step of a block's inner loop takes. |
    | `slice` | The keys for which one block computes results. With more keys, several blocks take each chunk. |
    | `panelSlots`, `keySlots` | The slots of the ring for panels, and of those for inputs along the keys. |
    | `tma` | Aligned inputs are loaded by TMA. |
  }];
  let parameters = (ins "int":$panel, "int":$slice, Plan_Int<"1">:$panelSlots,
                        Plan_Int<"1">:$keySlots, Plan_Flag:$tma);
  let genVerifyDecl = 1;
}

def Plan_SerialAttr : Plan_Attr<"Serial", "serial", "The schedule of a serial kernel"> {
  let description = [{
    | Field | Meaning |
    |---|---|
    | `threads` | The size of a block. |
    | `axes`, `threadsAlong` | The axes of a step's tiles, from the lowest bits of a thread's number up, and how many threads lie along each. |
    | `divided`, `dividedRun` | An axis that nothing sums over, which blocks divide among them, and the elements that a thread holds along it. |
    | `group` | The tokens between two barriers. |
    | `grouped` | What no state needs at once is computed for all of a group's tokens together. |
    | `timeMajor`, `innerLanes` | In the layout of a group, tokens take the lowest bits; and so many lanes lie along a value's other axis. |
  }];
  let parameters = (ins "int":$threads, "::mlir::ArrayAttr":$axes,
                        "::mlir::ArrayAttr":$threadsAlong,
                        OptionalParameter<"::mlir::StringAttr">:$divided, Plan_Int<"1">:$dividedRun,
                        "int":$group, Plan_Flag:$grouped, Plan_Flag:$timeMajor,
                        Plan_Int<"1">:$innerLanes);
  let genVerifyDecl = 1;
}

def Plan_DiagonalAttr : Plan_Attr<"Diagonal", "diagonal", "The schedule of a diagonal kernel"> {
  let description = [{
    A block has so many `threads`. The lowest `lanes` of them lie along the channels, and the others
    along time, where each takes a `run` of consecutive tokens.
  }];
  let parameters = (ins "int":$threads, "int":$lanes, "int":$run);
  let genVerifyDecl = 1;
}

def Plan_PanelsAttr : Plan_Attr<"Panels", "panels", "The schedule of a panel kernel"> {
  let description = [{
    The values that it stores may take `sharedBytes` of shared memory, and the rest lie in device memory.
  }];
  let parameters = (ins "int":$sharedBytes);
}

def Plan_ChainAttr : Plan_Attr<"Chain", "chain", "The schedule of a scan that applies a matrix"> {
  let description = [{
    A block carries so many `columns` of the state as an accumulator of the tensor cores.
  }];
  let parameters = (ins "int":$columns);
  let genVerifyDecl = 1;
}

def Plan_StreamingAttr : Plan_Attr<"Streaming", "streaming", "The schedule of a convolution"> {
  let description = [{
    Each thread takes `run` tokens of so many `channels`, and reads so many `tokens` at once. With
    `timeMajor`, a warp's lanes lie along time, and otherwise along the channels.
  }];
  let parameters = (ins "int":$channels, "int":$tokens, "int":$run, Plan_Flag:$timeMajor);
  let genVerifyDecl = 1;
}

//===--- Launches ---===//

def Plan_CountAttr : Plan_Attr<"Count", "count", "⌈size / divisor⌉, for a size known at launch"> {
  let description = [{
    Lists of counts are written as `["H" / 4, "T", 128]`. Without a size, the count is the divisor.
  }];
  let parameters = (ins StringRefParameter<>:$size, "int64_t":$divisor);
  let assemblyFormat = "`<` $size `,` $divisor `>`";
  let genVerifyDecl = 1;
}
def Plan_Counts : TypedArrayAttrBase<Plan_CountAttr, "counts">;

def Plan_PointerAttr : Plan_Attr<"Pointer", "pointer", "An argument: a tensor's address"> {
  let parameters = (ins StringRefParameter<>:$tensor);
  let assemblyFormat = "`<` $tensor `>`";
}
def Plan_StrideAttr : Plan_Attr<"Stride", "stride", "An argument: a tensor's stride, in elements"> {
  let parameters = (ins StringRefParameter<>:$tensor, StringRefParameter<>:$axis);
  let assemblyFormat = "`<` $tensor `,` $axis `>`";
}
def Plan_SizeAttr : Plan_Attr<"Size", "size", "An argument: a size that is known at launch"> {
  let parameters = (ins StringRefParameter<>:$name);
  let assemblyFormat = "`<` $name `>`";
}
def Plan_TensorMapAttr : Plan_Attr<"TensorMap", "tensor_map", "An argument: a descriptor for TMA"> {
  let description = [{
    The axes are listed innermost first, each with the extent of the box that one copy moves.

    ```mlir
    #plan.tensor_map<"k", ["K", "H", "T", "B"], [64, 1, 16, 1], swizzle 128>
    ```
  }];
  let parameters = (ins StringRefParameter<>:$tensor, "::mlir::ArrayAttr":$axes,
                        ArrayRefParameter<"int">:$box, "int":$swizzleBytes);
  let assemblyFormat = "`<` $tensor `,` $axes `,` ` ` `[` $box `]` `,` `swizzle` $swizzleBytes `>`";
  let genVerifyDecl = 1;
}
def Plan_Arguments : TypedArrayAttrBase<
    AnyAttrOf<[Plan_PointerAttr, Plan_StrideAttr, Plan_SizeAttr, Plan_TensorMapAttr]>,
    "kernel arguments">;

def Plan_BufferType : TypeDef<Plan_Dialect, "Buffer"> {
  let mnemonic = "buffer";
  let summary = "A tensor in the workspace";
}

#endif
