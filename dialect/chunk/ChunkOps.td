#ifndef RECURC_CHUNK_OPS_TD
#define RECURC_CHUNK_OPS_TD

include "mlir/IR/EnumAttr.td"
include "mlir/Interfaces/SideEffectInterfaces.td"
include "dialect/rec/RecBase.td"

def Chunk_Dialect : Dialect {
  let name = "chunk";
  let cppNamespace = "::recurc::chunk";
  let summary = "A recurrence, a chunk of tokens at a time";
  let description = [{
    The notation is that of `rec`. Inside `chunk.loop`, `T` runs over the tokens i of one chunk. A
    matrix between tokens also has the axis `T'` of source tokens j, and only its entries with
    j ≤ i are ever read. The last chunk may be short: no op sees a token past the end.
  }];
  let dependentDialects = ["::recurc::rec::RecDialect"];
}

def Chunk_Span : I32EnumAttr<"Span", "which tokens a product covers", [
    I32EnumAttrCase<"Prefix", 0, "prefix">, I32EnumAttrCase<"Suffix", 1, "suffix">,
    I32EnumAttrCase<"Total", 2, "total">, I32EnumAttrCase<"Before", 3, "before">]> {
  let cppNamespace = "::recurc::chunk";
}

def Chunk_Triangle : I32EnumAttr<"Triangle", "whether the diagonal is kept", [
    I32EnumAttrCase<"Lower", 0, "lower">, I32EnumAttrCase<"Strict", 1, "strict">,
    I32EnumAttrCase<"Early", 2, "early">]> {
  let cppNamespace = "::recurc::chunk";
}

class Chunk_Op<string mnemonic> : Op<Chunk_Dialect, mnemonic, [Pure, HasParent<"LoopOp">]> {
  let results = (outs F32:$result);
}

def Chunk_LoopOp : Rec_LoopOp<Chunk_Dialect, "loop"> {
  let summary = "A step, applied to each chunk in turn";
  let description = [{
    Like `rec.scan`, with the states as they enter the chunk. The next states have no `T`. The
    compiler chooses the chunk's length, so the region must be right for any; with a length of one
    it is the serial form.

    ```mlir
    %final, %out = chunk.loop (%S : [K, V] = %state) { ... rec.yield %next, %o }
    ```
  }];
  let arguments = (ins Variadic<F32>:$inits, ArrayAttr:$stateAxes);
}

def Chunk_DecayOp : Chunk_Op<"decay"> {
  let summary = "A running product of per-token factors";
  let description = [{
    `prefix` is Π f[m] over m ≤ i, `before` over m < i, `suffix` over m > i, and `total` over the
    whole chunk, without the axis `T`. A factor may be zero or negative. The compiler also uses
    `within`, which confines the product to aligned blocks of that many tokens.

    ```mlir
    %since_start = chunk.decay prefix %f
    ```
  }];
  let arguments = (ins Chunk_Span:$span, F32:$factor, OptionalAttr<I32Attr>:$within);
  let assemblyFormat = "$span $factor (`within` $within^)? attr-dict";
}

def Chunk_PairOp : Chunk_Op<"pair"> {
  let summary = "What each token reads of each earlier token's write";
  let description = [{
    pair[i, j] = Σ_k reader[i, k] writer[j, k] Π f[m, k] over j < m ≤ i. It is zero unless j ≤ i
    (`lower`) or j < i (`strict`). `early` is `strict` without f[i], for a read before the token's
    decay. The factor may lack the summed axis, or be left out.

    ```mlir
    %P = chunk.pair lower %q, %k over K decay %f
    ```
  }];
  let arguments = (ins Chunk_Triangle:$triangle, F32:$reader, F32:$writer, StrAttr:$axis,
                       Optional<F32>:$factor);
  let assemblyFormat = [{
    $triangle $reader `,` $writer `over` custom<Axis>($axis) (`decay` $factor^)? attr-dict
  }];
}

def Chunk_InverseOp : Chunk_Op<"inverse"> {
  let summary = "(I + L)⁻¹, where L is the part of a matrix below its diagonal";
  let description = [{
    ```mlir
    %W = chunk.inverse %L
    ```
  }];
  let arguments = (ins F32:$matrix);
  let assemblyFormat = "$matrix attr-dict";
}

def Chunk_ComposeOp : Chunk_Op<"compose"> {
  let summary = "Σ lhs[i, m] rhs[m, j] over j ≤ m ≤ i";
  let description = [{
    The compiler also uses `transposed`, which is Σ lhs[i, m] rhs[j, m] over m ≤ j ≤ i.

    ```mlir
    %M = chunk.compose %L, %W
    ```
  }];
  let arguments = (ins F32:$lhs, F32:$rhs, UnitAttr:$transposed);
  let assemblyFormat = "(`transposed` $transposed^)? $lhs `,` $rhs attr-dict";
}

def Chunk_MatmulOp : Chunk_Op<"matmul"> {
  let summary = "Σ matrix[i, j] tokens[j] over j ≤ i";
  let description = [{
    With `decay`, each term is also multiplied by Π f[m] over j < m ≤ i, or over j < m < i if it is
    `early`. That factor may have the feature axes of `tokens`. The compiler also uses `transposed`,
    which is Σ matrix[i, j] tokens[i] over i ≥ j, and has no decay.

    ```mlir
    %U = chunk.matmul %W, %residual
    ```
  }];
  let arguments = (ins F32:$matrix, F32:$tokens, Optional<F32>:$factor, UnitAttr:$early,
                       UnitAttr:$transposed);
  let assemblyFormat = [{
    (`transposed` $transposed^)? $matrix `,` $tokens (`decay` $factor^)? (`early` $early^)? attr-dict
  }];
}

def Chunk_BetweenOp : Chunk_Op<"between"> {
  let summary = "Only for the compiler: the decay from each token to each later one";
  let description = [{
    D[i, j] = Π f[m] over j < m ≤ i, for a factor without feature axes. With `early` it leaves out
    f[i], and the diagonal is zero.
  }];
  let arguments = (ins F32:$factor, UnitAttr:$early);
  let assemblyFormat = "$factor (`early` $early^)? attr-dict";
}

def Chunk_BelowOp : Chunk_Op<"below"> {
  let summary = "Only for the compiler: a matrix with zeros on its diagonal";
  let arguments = (ins F32:$matrix);
  let assemblyFormat = "$matrix attr-dict";
}

def Chunk_AccumulateOp : Chunk_Op<"accumulate"> {
  let summary = "Only for the compiler: what each token receives from the others, decayed on the way";
  let description = [{
    y[m] = Σ terms[j] Π f[n] over j < n < m, summed over the tokens j < m. With `reverse`, it is
    summed over the tokens j > m, and m < n < j.
  }];
  let arguments = (ins F32:$terms, F32:$factor, UnitAttr:$reverse);
  let assemblyFormat = "(`reverse` $reverse^)? $terms `decay` $factor attr-dict";
}

def Chunk_DecayAdjointOp : Op<Chunk_Dialect, "decay_adjoint",
                              [Pure, HasParent<"LoopOp">, AttrSizedOperandSegments]> {
  let summary = "Only for the compiler: the adjoint of every use of a decay that has a feature axis";
  let description = [{
    For each feature, take the sum

        t · total f  +  Σ E[i] r[i] before f[i]  +  Σ F[j] w[j] suffix f[j]  +  Σ M[i, j] r[i] w[j] D[i, j],

    where D[i, j] = Π f[m] over j < m < i, and the last term runs over j < i. It has a term with E for
    each reader r, one with F for each writer w, and one with M for each reader and writer, in the
    order (r₀, w₀), (r₀, w₁) and so on. The results are its derivatives by f, by each reader and by
    each writer. They share nearly all their work, which is why they are one op.

    ```mlir
    %df, %dr, %dw = chunk.decay_adjoint %f total %t readers(%r) by(%E) writers(%w) by(%F) pairs(%M) : f32, f32, f32
    ```
  }];
  let arguments = (ins F32:$factor, F32:$totalWeight, Variadic<F32>:$readers,
                       Variadic<F32>:$readerWeights, Variadic<F32>:$writers,
                       Variadic<F32>:$writerWeights, Variadic<F32>:$matrices);
  let results = (outs Variadic<F32>:$adjoints);
  let assemblyFormat = [{
    $factor `total` $totalWeight `readers` `(` $readers `)` `by` `(` $readerWeights `)`
    `writers` `(` $writers `)` `by` `(` $writerWeights `)` `pairs` `(` $matrices `)` attr-dict
    `:` type($adjoints)
  }];
  let extraClassDeclaration = [{
    ::mlir::Value ofFactor() { return getResult(0); }
    ::mlir::Value ofReader(size_t reader) { return getResult(1 + reader); }
    ::mlir::Value ofWriter(size_t writer) { return getResult(1 + getReaders().size() + writer); }
    ::mlir::Value matrixOf(size_t reader, size_t writer) {
      return getMatrices()[reader * getWriters().size() + writer];
    }
  }];
}

def Chunk_LevelOp : Chunk_Op<"level"> {
  let summary = "Only for the compiler: the entries where the highest bit of i xor j is `bit`";
  let arguments = (ins F32:$matrix, I32Attr:$bit);
  let assemblyFormat = "$matrix `at` $bit attr-dict";
}

def Chunk_SourceOp : Chunk_Op<"source"> {
  let summary = "A value without feature axes, at the source token j";
  let description = [{
    It scales the columns of a matrix between tokens.

    ```mlir
    %beta_j = chunk.source %beta
    ```
  }];
  let arguments = (ins F32:$input);
  let assemblyFormat = "$input attr-dict";
}

#endif
