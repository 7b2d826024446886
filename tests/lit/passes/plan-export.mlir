// RUN: recurc-opt %s --plan-export | sed 's/\\22//g' | FileCheck %s --implicit-check-not plan.stage

// The buffer lives from the stage that writes it to the stage that reads it. Only the functions stay.
// CHECK:      recurc.plan = "{
// CHECK-SAME:   form:serial
// CHECK-SAME:   purpose:the sums{{.*}}name:first
// CHECK-SAME:   purpose:the outputs{{.*}}name:second
// CHECK-SAME:   temporaries:{{.*}}name:~0
// CHECK:      func.func @first
// CHECK:      func.func @second
module attributes {recurc.target = "cpu"} {
  plan.program whole is serial {
    %sums = plan.buffer "~0" f32 ["B", "H"] of ["#sequences", "H"]
    plan.stage "the sums" writes(%sums) {
      plan.variant {
        plan.kernel @first grid ["#sequences", "H"] [#plan.pointer<"x">, #plan.pointer<"~0">]
      }
    }
    plan.stage "the outputs" reads(%sums) {
      plan.variant {
        plan.kernel @second grid ["#sequences"] [#plan.pointer<"~0">, #plan.pointer<"out">]
      }
    }
  }
  func.func @first() { return }
  func.func @second() { return }
}
