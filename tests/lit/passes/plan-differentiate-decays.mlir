// RUN: recurc-opt %s --plan-differentiate | FileCheck %s --check-prefix KEYS \
// RUN:   --implicit-check-not arith.divf --implicit-check-not math.log
// RUN: sed '/"f"/s/K/V/g; s/grad_f = #K/grad_f = #V/' %s | recurc-opt --plan-differentiate \
// RUN:   | FileCheck %s --check-prefix ROWS --implicit-check-not arith.divf --implicit-check-not math.log

// With a decay for each key, the reverse scan keeps it inside its pair, and gives v's gradient.
// KEYS:      plan.stage "the state at each chunk's start"
// KEYS:      plan.stage "the state's gradient at each chunk's end"
// KEYS-NEXT:   #plan.work<reverse = true, span = 64, rows = "V">
// KEYS:        %[[P:.*]] = chunk.pair lower %{{.*}} over K decay
// KEYS:        chunk.matmul transposed %[[P]]
// KEYS:        rec.output "grad_v"

// The map then needs no pair along the keys, and no product of decays but in the one op.
// KEYS:      plan.stage "the gradients within each chunk"
// KEYS-DAG:    %[[F:.*]] = rec.input "f"
// KEYS-DAG:    %[[Q:.*]] = rec.input "q"
// KEYS-DAG:    %[[K:.*]] = rec.input "k"
// KEYS:        chunk.loop () {
// KEYS-NEXT:     %[[READER:.*]] = arith.mulf %[[Q]], %[[F]]
// KEYS-NEXT:     %[[E:.*]] = rec.contract %{{.*}} over V
// KEYS-NEXT:     %[[G:.*]] = rec.contract %{{.*}} over V
// KEYS-NEXT:     %[[DP:.*]] = chunk.pair lower %{{.*}} over V
// KEYS-NEXT:     chunk.decay_adjoint %[[F]] total %{{.*}} readers(%[[READER]]) by(%[[E]]) writers(%[[K]]) by(%[[G]]) pairs(%[[DP]])
// KEYS-NOT:      chunk.
// KEYS-DAG:    rec.output "grad_q"
// KEYS-DAG:    rec.output "grad_k"
// KEYS-DAG:    rec.output "grad_f"

// With one for each row, the axes are swapped, and the scans give the gradients of q and k.
// ROWS-NOT:  plan.stage "the reads"
// ROWS:      plan.stage "the state at each chunk's start"
// ROWS-NEXT:   #plan.work<span = 64, rows = "K">
// ROWS:        chunk.pair lower %{{.*}} over V decay
// ROWS:        rec.output "grad_q"
// ROWS:      plan.stage "the state's gradient at each chunk's end"
// ROWS-NEXT:   #plan.work<reverse = true, span = 64, rows = "K">
// ROWS:        rec.output "grad_k"
// ROWS:      plan.stage "the gradients within each chunk"
// ROWS-NEXT:   #plan.work<span = 64, parallel = true, rows = "K">
// ROWS:        %[[V:.*]] = rec.input "v"
// ROWS:        %[[P:.*]] = chunk.pair lower %{{.*}} over K
// ROWS-NEXT:   chunk.decay_adjoint {{.*}} writers(%[[V]]) {{.*}} pairs(%[[P]])
// ROWS-DAG:    rec.output "grad_v"
// ROWS-DAG:    rec.output "grad_f"
#K = #rec.binding<dtype = bf16, unitAxis = "K", alignment = 16, mappable = true>
#V = #rec.binding<dtype = bf16, unitAxis = "V", alignment = 16, mappable = true>
module attributes {recurc.target = "sm_90a"} {
  plan.program whole {
    plan.recurrence gradients {grad_f = #K, grad_k = #K, grad_q = #K, grad_v = #V} {
      plan.form chunked {
        rec.func @memory heads(H = 2) fixed features(K = 16, V = 16) {
          %q = rec.input "q" [B, T, H, K] bound #K
          %k = rec.input "k" [B, T, H, K] bound #K
          %v = rec.input "v" [B, T, H, V] bound #V
          %f = rec.input "f" [B, T, H, K] bound #K
          %zero = rec.constant 0.0
          %final, %out = rec.scan (%S : [K, V] = %zero) {
            %kept = arith.mulf %f, %S : f32
            %write = arith.mulf %k, %v : f32
            %next = arith.addf %kept, %write : f32
            %o = rec.contract %q, %next over K
            rec.yield %next, %o
          }
          rec.output "out" [B, T, H, V] = %out bound #V
        }
      }
    }
  }
}
