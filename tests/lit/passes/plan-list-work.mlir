// DEFINE: %{plan} = recurc compile gla --dtype bf16 --set K=64 --set V=64 --emit plan -o -
// RUN: %{plan} --target sm_90a --lengths 1,2 | recurc-opt --plan-list-work | FileCheck %s

// A second run of the pass adds no second program.
// CHECK:     plan.program whole
// CHECK:     plan.listed
// CHECK:     plan.program work_list
// CHECK:     plan.stage "lists the sequences, longest first"
// CHECK-NOT: work_list

// Sequences that are not packed have one length, a sequence's segments do too, and Vulkan does not
// say in which order blocks run.
// RUN: %{plan} --target sm_90a --lengths 1,2 --segments 4 | not grep -e plan.listed -e work_list
// RUN: %{plan} --target sm_90a | not grep -e plan.listed -e work_list
// RUN: %{plan} --target vulkan --lengths 1,2 | not grep -e plan.listed -e work_list
