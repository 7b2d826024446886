// RUN: recurc-opt %s --split-input-file --verify-diagnostics

#K = #rec.binding<dtype = f32, unitAxis = "K", alignment = 16, mappable = false>
plan.program whole {
  plan.stage "s" {
    rec.func @f heads(H = 2) fixed features(K = 8) {
      %x = rec.input "x" [B, T, H, K] bound #K
      %out = rec.scan () {
        // expected-error @+1 {{'N' is not a feature axis}}
        %sum = rec.reduce sum %x over N
        rec.yield %sum
      }
      rec.output "out" [B, T, H, K] = %out bound #K
    }
  }
}

// -----

#K = #rec.binding<dtype = f32, unitAxis = "K", alignment = 16, mappable = false>
plan.program whole {
  plan.stage "s" {
    // expected-error @+1 {{"N" is not a feature axis of this stage}}
    rec.func @f heads(H = 2) fixed features(K = 8)
        attributes {plan.work = #plan.work<rows = "N">} {
      %x = rec.input "x" [B, T, H, K] bound #K
      %out = rec.scan () {
        rec.yield %x
      }
      rec.output "out" [B, T, H, K] = %out bound #K
    }
  }
}

// -----

#K = #rec.binding<dtype = f32, unitAxis = "K", alignment = 16, mappable = false>
plan.program whole {
  %b = plan.buffer "~0" f32 ["B", "T", "H", "K"] of ["#rows", "T", "H", 8]
  // expected-error @+1 {{reads the buffer "~0" before any stage writes it}}
  plan.stage "s" reads(%b) {
    rec.func @f heads(H = 2) fixed features(K = 8) {
      %x = rec.input "~0" [B, T, H, K] bound #K
      %out = rec.scan () {
        rec.yield %x
      }
      rec.output "out" [B, T, H, K] = %out bound #K
    }
  }
}

// -----

#K = #rec.binding<dtype = f32, unitAxis = "K", alignment = 16, mappable = false>
plan.program whole {
  %b = plan.buffer "~0" f32 ["B", "T", "H", "K"] of ["#rows", "T", "H", 8]
  plan.stage "s" {
    rec.func @f heads(H = 2) fixed features(K = 8) {
      %x = rec.input "x" [B, T, H, K] bound #K
      %out = rec.scan () {
        rec.yield %x
      }
      // expected-error @+1 {{does not list the buffer "~0" among those that it writes}}
      rec.output "~0" [B, T, H, K] = %out bound #K
    }
  }
}

// -----

#K = #rec.binding<dtype = f32, unitAxis = "K", alignment = 16, mappable = false>
plan.program whole {
  %b = plan.buffer "~0" bf16 ["B", "T", "H", "K"] of ["#rows", "T", "H", 8]
  plan.stage "s" writes(%b) {
    rec.func @f heads(H = 2) fixed features(K = 8) {
      %x = rec.input "x" [B, T, H, K] bound #K
      %out = rec.scan () {
        rec.yield %x
      }
      // expected-error @+1 {{holds 'bf16', not 'f32'}}
      rec.output "~0" [B, T, H, K] = %out bound #K
    }
  }
}

// -----

#K = #rec.binding<dtype = f32, unitAxis = "K", alignment = 16, mappable = false>
plan.program whole {
  plan.stage "s" {
    rec.func @f heads(H = 2) fixed features(K = 8) {
      // expected-error @+1 {{the tensor "x" of a stage must be bound}}
      %x = rec.input "x" [B, T, H, K]
      %out = rec.scan () {
        rec.yield %x
      }
      rec.output "out" [B, T, H, K] = %out bound #K
    }
  }
}

// -----

#K = #rec.binding<dtype = f32, unitAxis = "K", alignment = 16, mappable = false>
plan.program whole {
  plan.stage "s" {
    // expected-error @+1 {{cannot depend on a state that is not replayed}}
    rec.func @f heads(H = 2) fixed features(K = 8)
        attributes {plan.work = #plan.work<reverse = true, span = 16, replayed = 1>} {
      %x = rec.input "x" [B, T, H, K] bound #K
      %zero = rec.constant 0.0
      %finals:2, %out = rec.scan (%s : [K] = %zero, %adjoint : [K] = %zero) {
        %next = arith.addf %s, %adjoint : f32
        rec.yield %next, %x, %next
      }
      rec.output "out" [B, T, H, K] = %out bound #K
    }
  }
}

// -----

#K = #rec.binding<dtype = f32, unitAxis = "K", alignment = 16, mappable = false>
plan.program whole {
  plan.stage "s" {
    // expected-error @+1 {{replays more states than it has}}
    rec.func @f heads(H = 2) fixed features(K = 8)
        attributes {plan.work = #plan.work<span = 16, replayed = 1>} {
      %x = rec.input "x" [B, T, H, K] bound #K
      %out = rec.scan () {
        rec.yield %x
      }
      rec.output "out" [B, T, H, K] = %out bound #K
    }
  }
}

// -----

#K = #rec.binding<dtype = f32, unitAxis = "K", alignment = 16, mappable = false>
plan.program whole {
  plan.stage "s" {
    // expected-error @+1 {{which needs a chunk.loop}}
    plan.variant as #plan.chunked<rows = 64> {
      rec.func @f heads(H = 2) fixed features(K = 8) {
        %x = rec.input "x" [B, T, H, K] bound #K
        %out = rec.scan () {
          rec.yield %x
        }
        rec.output "out" [B, T, H, K] = %out bound #K
      }
    }
  }
}

// -----

#K = #rec.binding<dtype = f32, unitAxis = "K", alignment = 16, mappable = false>
plan.program whole {
  plan.stage "s" {
    // expected-error @+1 {{which needs a rec.conv}}
    plan.variant as #plan.streaming<channels = 1, tokens = 4, run = 4> {
      rec.func @f heads(H = 2) fixed features(K = 8) {
        %x = rec.input "x" [B, T, H, K] bound #K
        %out = rec.scan () {
          rec.yield %x
        }
        rec.output "out" [B, T, H, K] = %out bound #K
      }
    }
  }
}

// -----

plan.program whole {
  // expected-error @+1 {{needs a name with a '~'}}
  %b = plan.buffer "x" f32 ["B"] of [1]
}

// -----

plan.program whole {
  // expected-error @+1 {{a count for each}}
  %b = plan.buffer "~0" f32 ["B", "H"] of [1]
}

// -----

plan.program segments {}
// expected-error @+1 {{is out of order}}
plan.program whole {}

// -----

plan.program whole {
  // expected-error @+1 {{holds one function, or its forms}}
  plan.recurrence {}
}

// -----

plan.program whole {
  plan.recurrence {
    // expected-error @+1 {{is empty exactly if it has an obstacle}}
    plan.form serial {}
  }
}

// -----

plan.program whole {
  // expected-error @+1 {{holds one function, or its variants}}
  plan.stage "s" {}
}

// -----

plan.program whole {
  plan.stage "s" {
    plan.variant {
      // expected-error @+1 {{names no function of the module}}
      plan.kernel @missing grid [1] []
    }
  }
}

// -----

// expected-error @+1 {{cannot have the attribute plan.precision}}
module attributes {plan.precision = #plan.precision<operand = f32>} {}

// -----

// expected-error @+1 {{a chunk has 16, 32 or 64 tokens}}
#bad = #plan.options<chunk = 48>

// -----

// expected-error @+1 {{parallel and replayed work need a span}}
#bad = #plan.work<parallel = true>

// -----

// expected-error @+1 {{only 16-bit operands come in two parts}}
#bad = #plan.precision<operand = f32, twoParts = true>

// -----

plan.program whole {
  plan.stage "s" {
    // expected-error @+1 {{f16 operands come in two parts only in a watched stage}}
    rec.func @f heads(H = 2) fixed features(K = 8)
        attributes {plan.precision = #plan.precision<operand = f16, twoParts = true>} {
      rec.scan () { rec.yield }
    }
  }
}

// -----

plan.program whole {
  plan.stage "s" {
    // expected-error @+1 {{a watched stage needs a buffer of magnitudes}}
    rec.func @f heads(H = 2) fixed features(K = 8) attributes {plan.watched} {
      rec.scan () { rec.yield }
    }
  }
}

// -----

plan.program whole {
  plan.stage "s" {
    // expected-error @+1 {{the stage does not read its buffer of repeats, "~repeats0"}}
    rec.func @f heads(H = 2) fixed features(K = 8) attributes {plan.repeated = "~repeats0"} {
      rec.scan () { rec.yield }
    }
  }
}

// -----

plan.program whole {
  // expected-error @+1 {{holds magnitudes, so it needs the axes sequence, site, copy and level}}
  %levels = plan.buffer "~magnitudes0" f32 ["sequence"] of ["#sequences"]
}

// -----

// expected-error @+1 {{slots, TMA, stacking and staggering need a ring}}
#bad = #plan.chunked<rows = 64, supply = direct, tma = true>

// -----

// expected-error @+1 {{a block's heads need a ring, as many prepare warps each}}
#bad = #plan.chunked<rows = 64, heads = 2, prepareWarps = 3>

// -----

// expected-error @+1 {{a store warp}}
#bad = #plan.chunked<rows = 64, storeWarp = true>

// -----

// expected-error @+1 {{powers of two that fit in the block}}
#bad = #plan.serial<threads = 32, axes = ["K"], threadsAlong = [64], group = 32>

// -----

// expected-error @+1 {{an extent for each}}
#bad = #plan.tensor_map<"k", ["K", "T"], [64], swizzle 128>

// -----

#K = #rec.binding<dtype = f32, unitAxis = "K", alignment = 16, mappable = false>
plan.program whole {
  %b = plan.buffer residual "~0" f32 ["B", "T", "H", "K"] of ["#rows", "T", "H", 8]
  // expected-error @+1 {{depends on a gradient, so it cannot write the residual "~0"}}
  plan.stage "s" writes(%b) {
    rec.func @f heads(H = 2) fixed features(K = 8) {
      %x = rec.input "grad_out" [B, T, H, K] bound #K
      %out = rec.scan () {
        rec.yield %x
      }
      rec.output "~0" [B, T, H, K] = %out bound #K
    }
  }
}

// -----

#K = #rec.binding<dtype = f32, unitAxis = "K", alignment = 16, mappable = false>
plan.program whole {
  plan.stage "s" {
    rec.func @f heads(H = 2) fixed features(K = 8) {
      %x = rec.input "x" [B, T, H, K] bound #K
      // expected-error @+1 {{each output of the loop goes straight to one rec.output}}
      %y = rec.scan () { rec.yield %x }
    }
  }
}

// -----

#K = #rec.binding<dtype = f32, unitAxis = "K", alignment = 16, mappable = false>
plan.program whole {
  plan.stage "s" {
    // expected-error @+1 {{a stage with a rec.total has one output}}
    rec.func @f heads(H = 2) fixed features(K = 8) {
      %x = rec.input "x" [B, H, K] bound #K
      %y = rec.total %x
    }
  }
}

// -----

#K = #rec.binding<dtype = f32, unitAxis = "K", alignment = 16, mappable = false>
plan.program whole {
  plan.stage "s" {
    rec.func @f heads(H = 2) fixed features(K = 8) {
      // expected-error @+1 {{otherwise only axes of the output}}
      %x = rec.input "x" [B, H, K] bound #K
      %y = rec.total %x
      rec.output "y" [H] = %y bound #K
    }
  }
}

// -----

// expected-error @+1 {{aligned to a power of two from that size up to 16}}
#bad = #rec.binding<dtype = f32, unitAxis = "K", alignment = 2, mappable = false>

// -----

#K = #rec.binding<dtype = f32, unitAxis = "K", alignment = 16, mappable = false>
plan.program whole {
  plan.stage "s" {
    rec.func @f heads(H = 2) fixed features(K = 8) {
      // expected-error @+1 {{a tensor with an entry for each span needs work with a span}}
      %x = rec.input "x" [B/16, H, K] bound #K
      %y = rec.scan () { rec.yield %x }
      rec.output "y" [B, T, H, K] = %y bound #K
    }
  }
}

// -----

#K = #rec.binding<dtype = f32, unitAxis = "K", alignment = 16, mappable = false>
plan.program whole {
  plan.stage "s" {
    rec.func @f heads(H = 2) fixed features(K = 8) {
      %x = rec.input "x" [B, T, H, K] bound #K
      // expected-error @+1 {{an op with the axis T belongs in the loop}}
      %size = math.absf %x : f32
      %y = rec.scan () { rec.yield %size }
      rec.output "y" [B, T, H, K] = %y bound #K
    }
  }
}

// -----

#K = #rec.binding<dtype = f32, unitAxis = "K", alignment = 16, mappable = false>
plan.program whole {
  plan.stage "s" {
    // expected-error @+1 {{a map over chunks has no states, names its rows}}
    rec.func @f heads(H = 2) fixed features(K = 8) attributes {plan.work = #plan.work<span = 64, parallel = true>} {
      %x = rec.input "x" [B, T, H, K] bound #K
      %y = chunk.loop () { rec.yield %x }
      rec.output "y" [B, T, H, K] = %y bound #K
    }
  }
}

// -----

// expected-error @+1 {{a panel has 16, 32 or 64 rows}}
#schedule = #plan.map<panel = 48, slice = 64>

// -----

// expected-error @+1 {{a ring has 1 to 8 slots}}
#schedule = #plan.map<panel = 64, slice = 64, panelSlots = 9>
