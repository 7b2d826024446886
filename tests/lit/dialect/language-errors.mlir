// RUN: recurc-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{has no recurrence}}
rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
}

// -----

// expected-error @+1 {{writes nothing}}
rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  %y = rec.scan () {
    rec.yield %x
  }
}

// -----

// expected-error @+1 {{the name 'T' is taken}}
rec.func @f heads(H = 2) features(T = 4) {}

// -----

// expected-error @+1 {{the size of K must be from 1 to 4096, not 0}}
rec.func @f heads(H = 2) features(K = 0) {}

// -----

// expected-error @+1 {{the size of H must be at least 1}}
rec.func @f heads(H = 0) features() {}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{unknown axis 'Q'; this operator has [B, T, H, K, V]}}
  %a = rec.input "a" [B, Q]
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{the axis K is listed twice}}
  %a = rec.input "a" [K, K]
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{only the head axis can be grouped}}
  %a = rec.input "a" [K/G]
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{only a feature axis can be optional}}
  %a = rec.input "a" [H?]
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{only B, as the first axis}}
  %a = rec.input "a" [H, B...]
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{needs the batch axis B}}
  %a = rec.input "a" [T, H]
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{the name 'x' is taken}}
  %a = rec.input "x" [H]
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{the name 'cu_seqlens' is taken}}
  %a = rec.input "cu_seqlens" [H]
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{must be letters, digits}}
  %a = rec.input "a b" [H]
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{stored as f32, bf16 or f16}}
  %a = rec.input "a" [H] as i8
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{both shapes of a tensor must list the same axes}}
  %a = rec.input "a" [H] or [K] when "t"
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{the name 'K' is taken}}
  %a = rec.flag "K" default true
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{the default has the axes [B, T, H, K]}}
  %a = rec.option "a" default %x
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  %c = rec.constant 1.0
  // expected-error @+1 {{takes the result of a rec.input}}
  %a = rec.given %c
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{'H' is not a feature axis}}
  %a = rec.size H
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{no operand has the axis V}}
  %a = rec.contract %x, %x over V
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{use arith.mulf for an elementwise product}}
  %a = rec.outer %x, %x
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{'math.atan' cannot be used in a spec}}
  %a = math.atan %x : f32
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{values in a spec are f32 or i1}}
  %a = arith.constant 1.0 : f64
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{used before it is defined}}
  %a = math.exp %b : f32
  %b = math.exp %a : f32
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{an output needs the axes B and H}}
  rec.output "o" [B, T, K] = %x
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{an output cannot have grouped or optional axes}}
  rec.output "o" [B, T, H/G, K] = %x
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{the value has the axes [K]}}
  rec.output "o" [B, T, H] = %x
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  %y = rec.scan () {
    rec.yield %x
  }
  // expected-error @+1 {{there is no input "z"}}
  rec.output "o" [B, T, H, K] = %y like "z"
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  %y = rec.scan () {
    rec.yield %x
  }
  // expected-error @+1 {{there is no flag "z"}}
  rec.output "o" [B, T, H, K] = %y if "z"
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{the initial state has the axes [T]}}
  %f = rec.scan (%S : [K] = %x) { rec.yield %S }
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{'Q' is not a feature axis}}
  %f = rec.scan (%S : [Q] = %x) { rec.yield %S }
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  %c = rec.constant 1.0
  // expected-error @+1 {{the next state has the axes [K]}}
  %f = rec.scan (%S : [V] = %c) { rec.yield %x }
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  %c = rec.constant 1.0
  // expected-error @+1 {{the next state has the axes [T]}}
  %f = chunk.loop (%S : [K] = %c) { rec.yield %x }
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{yield the next value of each state}}
  %f = rec.scan (%S : [] = %x, %R : [] = %x) { rec.yield %S }
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{must end with 'rec.yield'}}
  rec.scan () { %a = math.exp %x : f32 }
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  %y = rec.scan () {
    rec.yield %x
  }
  // expected-error @+1 {{an operator has one recurrence}}
  %f, %z = rec.conv %x, %x, %x over K history V
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{the history needs an axis of its own}}
  %f, %z = rec.conv %x, %x, %x over K history K
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{the input has the axes [K]}}
  %f, %z = rec.conv %x, %x, %x over K history V
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  %y = rec.scan () {
    // expected-error @+1 {{a sum over T belongs in a chunk.loop}}
    %a = rec.contract %x, %x over T
    rec.yield %x
  }
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  %y = rec.scan () {
    // expected-error @+1 {{a loop belongs directly in a rec.func}}
    %a = rec.scan () { rec.yield %x }
    rec.yield %x
  }
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  %y = rec.scan () {
    // expected-error @+1 {{expects parent op 'chunk.loop'}}
    %a = chunk.decay prefix %x
    rec.yield %x
  }
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  %y = chunk.loop () {
    // expected-error @+1 {{the matrix has the axes [K]}}
    %a = chunk.inverse %x
    rec.yield %x
  }
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  %y = chunk.loop () {
    // expected-error @+1 {{the operand has the axes [K]}}
    %a = chunk.source %x
    rec.yield %x
  }
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  %y = chunk.loop () {
    %p = chunk.pair lower %x, %x over K
    // expected-error @+1 {{the operand has the axes [T']}}
    %a = chunk.matmul %p, %p
    rec.yield %x
  }
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 4) {
  %x = rec.input "x" [B, T, H, K]
  %y = chunk.loop () {
    %p = chunk.pair lower %x, %x over K
    // expected-error @+1 {{a matrix between tokens cannot have feature axes}}
    %a = arith.mulf %p, %x : f32
    rec.yield %x
  }
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 3) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{pairs need an axis of even size, but V is 3}}
  %a = rec.partner %x along V
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 3) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{V counts pairs, so it must be at most half of K}}
  %a = rec.rotate %x along K by %x along V
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 3) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{are for gradients}}
  %a = rec.input "grad_x" [H]
}

// -----

rec.func @f heads(H = 2) features(K = 4, V = 3) {
  %x = rec.input "x" [B, T, H, K]
  // expected-error @+1 {{a group's count is a name}}
  %a = rec.input "a" [H/2]
}

// -----

rec.func @f heads(H = 2) features(K = 4) {
  // expected-error @+1 {{a group's count is a name}}
  %a = rec.input "a" [H/"#strips"]
}

// -----

rec.func @f heads(H = 2) features(K = 4) {
  %x = rec.input "x" [B, T, H, K]
  %y = chunk.loop () {
    %pairs = chunk.pair lower %x, %x over K
    // expected-error @+1 {{only the compiler may use 'transposed', since a token cannot see later ones}}
    %later = chunk.matmul transposed %pairs, %x
    rec.yield %later
  }
  rec.output "y" [B, T, H, K] = %y
}

// -----

rec.func @f heads(H = 2) features(K = 4) attributes {plan.work = #plan.work<>} {
  %x = rec.input "x" [B, T, H, K]
  %t = rec.input "t" [H, K]
  %y = chunk.loop () {
    // expected-error @+1 {{a decay's adjoint needs a weight for each reader and writer, a matrix for each two}}
    %d:3 = chunk.decay_adjoint %x total %t readers(%x) by(%x) writers(%x) by(%x) pairs() : f32, f32, f32
    rec.yield %d#0
  }
}

// -----

rec.func @f heads(H = 2) features(K = 4) attributes {plan.work = #plan.work<>} {
  %x = rec.input "x" [B, T, H, K]
  %y = chunk.loop () {
    // expected-error @+1 {{the weight of the total}}
    %d = chunk.decay_adjoint %x total %x readers() by() writers() by() pairs() : f32
    rec.yield %d
  }
}
