// A causal depthwise convolution, with the newest tap last:
//   y[t] = bias + Σ_j weight[j] x[t − W + 1 + j]      out = silu(y), or y
// The state holds the last W − 1 or W inputs, oldest first.
rec.func @causal_conv1d heads(D = 5376) features(W = 4, S = 3) {
  %channels_first = rec.flag "channels_first" default false
  %activation = rec.flag "activation" default false
  %return_preactivation = rec.flag "return_preactivation" default false
  %x = rec.input "x" [B..., T, D] or [B..., D, T] when "channels_first"
  %weight = rec.input "weight" [D, W]
  %bias = rec.input "bias" [D] default 0.0
  %state = rec.input "state" [B..., D, S] default 0.0

  %final, %sum = rec.conv %x, %weight, %state over W history S
  %y = arith.addf %sum, %bias : f32
  %activated = rec.silu %y
  %out = arith.select %activation, %activated, %y : f32

  rec.output "out" [B..., T, D] or [B..., D, T] when "channels_first" = %out like "x"
  rec.output "preactivation" [B..., T, D] or [B..., D, T] when "channels_first" = %y like "x"
      if "return_preactivation"
  rec.output "final_state" [B..., D, S] = %final like "x"
}
