#ifndef RECURC_PLAN_OPS_TD
#define RECURC_PLAN_OPS_TD

include "mlir/IR/BuiltinAttributes.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/IR/OpBase.td"
include "dialect/plan/PlanAttrs.td"

class Plan_Op<string mnemonic, string text, list<Trait> traits = []>
    : Op<Plan_Dialect, mnemonic, traits> {
  let summary = text;
}
class Plan_RegionOp<string mnemonic, string text, list<Trait> traits = []>
    : Plan_Op<mnemonic, text, traits # [NoTerminator, SingleBlock, NoRegionArguments]> {
  let regions = (region SizedRegion<1>:$region);
  let hasRegionVerifier = 1;
}

def Plan_ProgramOp : Plan_RegionOp<"program", "Stages that run in order",
                                   [HasParent<"::mlir::ModuleOp">]> {
  let description = [{
    A launch runs either the program for `whole` sequences or the one for `segments`. On a GPU, a call
    with integer tensors then runs the `index_check`, and one with packed sequences may first run the
    `work_list`. A stage may read only the buffers that an earlier one has written.

    ```mlir
    plan.program whole is chunked {
      %phase = plan.buffer "~0" f32 ["B", "T", "H"] of ["#rows", "T", "H"]
      plan.stage "the phases" writes(%phase) { ... }
      plan.stage "the outputs" reads(%phase) { ... }
    }
    ```
  }];
  let arguments = (ins Plan_ProgramKind:$kind, OptionalAttr<Plan_FormKind>:$form);
  let assemblyFormat = "$kind (`is` $form^)? attr-dict-with-keyword custom<Body>($region)";
}

def Plan_RecurrenceOp : Plan_RegionOp<"recurrence", "A function whose form is still open",
                                      [HasParent<"ProgramOp">]> {
  let description = [{
    It holds a `rec.func`, and later a `plan.form` for each way to compute that, best first. With
    `gradients`, it stands for the function's backward pass: each output is then the gradient that is
    given of it, and the dictionary binds the gradients that are wanted. `purpose` replaces that of
    each of its stages. One that is `minor` only serves another, and has no matrix state, so it need
    not be chunked where the caller has asked for that.
  }];
  let arguments = (ins OptionalAttr<StrAttr>:$purpose, OptionalAttr<DictionaryAttr>:$gradients,
                       UnitAttr:$minor);
  let assemblyFormat = [{
    ($purpose^)? (`minor` $minor^)? (`gradients` $gradients^)? attr-dict-with-keyword
    custom<Body>($region)
  }];
}

def Plan_FormOp : Plan_RegionOp<"form", "One way to compute a recurrence",
                                [HasParent<"RecurrenceOp">]> {
  let description = [{
    It holds a `rec.func`, and later the buffers and stages that this is cut into. A pass that finds
    the form impossible empties it, and records the `obstacle` and the op that is in the way.
    `remarks` reach the user if the form is chosen. A backward pass has two chunked forms, and the second
    is marked `byScans`: it finds every gradient by a scan, where the first has a map over chunks.
    A form that `spills` has a kernel that will not fit its registers, and yields to another of its kind.

    ```mlir
    plan.form chunked blocked "this multiplies the state by itself" at loc("step.mlir":7:13) {}
    ```
  }];
  let arguments = (ins Plan_FormKind:$kind, OptionalAttr<StrAttr>:$obstacle,
                       OptionalAttr<LocationAttr>:$obstacleLocation,
                       OptionalAttr<StrArrayAttr>:$remarks, UnitAttr:$byScans, UnitAttr:$spills);
  let assemblyFormat = [{
    $kind (`blocked` $obstacle^ `at` $obstacleLocation)? attr-dict-with-keyword custom<Body>($region)
  }];
}

def Plan_BufferOp : Plan_Op<"buffer", "A tensor in the workspace", [
    ParentOneOf<["ProgramOp", "FormOp"]>,
    DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmResultNames"]>]> {
  let description = [{
    Its name has a `~`, as no name in a spec can. It takes memory from the first stage that uses it to
    the last. It is contiguous, but that its rows start at multiples of `rowAlignment` elements.

    A `residual` has the same name and contents in both passes, so a caller may keep it from one for the
    other. The backward pass still has the stages that write it, for callers that keep nothing.

    ```mlir
    %states = plan.buffer "~2" f32 ["B", "H", "K"] of ["#spans" / 512, "H", 128]
    ```
  }];
  let arguments = (ins StrAttr:$name, TypeAttr:$elementType, StrArrayAttr:$axes, Plan_Counts:$shape,
                       UnitAttr:$residual,
                       DefaultValuedOptionalAttr<ConfinedAttr<I32Attr, [IntPositive]>, "1">:$rowAlignment);
  let results = (outs Plan_BufferType:$result);
  let assemblyFormat = [{
    (`residual` $residual^)? $name $elementType $axes `of` custom<Counts>($shape) attr-dict
  }];
  let hasVerifier = 1;
}

def Plan_StageOp : Plan_RegionOp<"stage", "One launch",
                                 [ParentOneOf<["ProgramOp", "FormOp"]>, AttrSizedOperandSegments]> {
  let description = [{
    It holds a `rec.func`, and once it is scheduled its variants. The function names the stage's
    buffers in `rec.input` and `rec.output`, as it does the caller's tensors. `chunked` marks a stage
    whose scan is to become a `chunk.loop`. One that `recomputes` serves only to find the residuals of
    a backward pass again, and is skipped if the caller has kept them.
  }];
  let arguments = (ins StrAttr:$purpose, UnitAttr:$chunked, Variadic<Plan_BufferType>:$reads,
                       Variadic<Plan_BufferType>:$writes, UnitAttr:$recomputes);
  let assemblyFormat = [{
    $purpose (`chunked` $chunked^)? (`recomputes` $recomputes^)? (`reads` `(` $reads^ `)`)?
    (`writes` `(` $writes^ `)`)? attr-dict-with-keyword custom<Body>($region)
  }];
  let extraClassDeclaration = [{
    /// Null once the stage has variants.
    ::recurc::rec::FuncOp getFunction();
    /// The stage that runs after this one in the same block, or null.
    StageOp getNextStage();
    /// In a backward pass: whether it reads a gradient that the caller gives, or a buffer that is
    /// computed from one.
    bool needsGradients();
  }];
}

def Plan_VariantOp : Plan_RegionOp<"variant", "One kernel that can run a stage",
                                   [HasParent<"StageOp">]> {
  let description = [{
    It holds a `rec.func`, and later a `plan.kernel`. A wave is `blocksPerSm` blocks on every SM, and
    a launch takes the variant whose waves, at `waveCost` each, cost least. One that `takesNextStage`
    does that stage's work too. `notes` describe the schedule to the user.
  }];
  let arguments = (ins
      OptionalAttr<AnyAttrOf<[Plan_ChunkedAttr, Plan_MapAttr, Plan_SerialAttr, Plan_ChainAttr,
                              Plan_DiagonalAttr, Plan_PanelsAttr,
                              Plan_StreamingAttr]>>:$schedule,
      DefaultValuedOptionalAttr<ConfinedAttr<I32Attr, [IntPositive, IntMaxValue<32>]>, "1">:$blocksPerSm,
      DefaultValuedOptionalAttr<F64Attr, "1.0">:$waveCost, UnitAttr:$takesNextStage,
      OptionalAttr<StrArrayAttr>:$notes);
  let assemblyFormat = "(`as` $schedule^)? attr-dict-with-keyword custom<Body>($region)";
  let extraClassDeclaration = [{
    /// Null once the kernel has been emitted.
    ::recurc::rec::FuncOp getFunction();
  }];
}

def Plan_KernelOp : Plan_Op<"kernel", "How to launch a function of the module",
                            [HasParent<"VariantOp">]> {
  let description = [{
    The number of blocks is `gridMultiplier` times the product of `grid`, over `gridDivisor` and
    rounded up. On a GPU, the function gives the size of a block and its shared memory, and on the
    CPU each thread has `scratchBytes`. A chunked kernel takes `chunk` tokens at a time. The other
    attributes are the fields of `Kernel` in `dialect/contract/Plan.h`.

    ```mlir
    plan.kernel @recurc_serial grid ["H", "#sequences"] [#plan.pointer<"x">, #plan.size<"T">]
    ```
  }];
  let arguments = (ins FlatSymbolRefAttr:$function, Plan_Counts:$grid, Plan_Arguments:$arguments,
      DefaultValuedOptionalAttr<I64Attr, "1">:$gridMultiplier,
      DefaultValuedOptionalAttr<I64Attr, "1">:$gridDivisor,
      DefaultValuedOptionalAttr<I32Attr, "0">:$chunk,
      DefaultValuedOptionalAttr<I64Attr, "0">:$scratchBytes,
      DefaultValuedOptionalAttr<I32Attr, "0">:$slabTokens,
      DefaultValuedOptionalAttr<I64Attr, "0">:$savedBytes, OptionalAttr<StrArrayAttr>:$written,
      UnitAttr:$isTotal, UnitAttr:$waitsAtStart, UnitAttr:$waitsToWrite,
      DefaultValuedOptionalAttr<ConfinedAttr<I32Attr, [IntPositive]>, "1">:$sharingHeads,
      OptionalAttr<StrArrayAttr>:$sharedGroups,
      DefaultValuedOptionalAttr<ConfinedAttr<I32Attr, [IntPositive]>, "1">:$subtokens);
  let assemblyFormat = "$function `grid` custom<Counts>($grid) $arguments attr-dict";
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// The `gpu.func`, or on the CPU the `func.func`. Null if there is none of that name.
    ::mlir::Operation *findFunction();
  }];
}

#endif
