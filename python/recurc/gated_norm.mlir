// out = x / rms(x) · weight · gate(z), where the gate is silu or a sigmoid.
rec.func @gated_norm heads(H = 16) features(V = 128) {
  %x = rec.input "x" [B, T, H, V]
  %z = rec.input "z" [B, T, H, V]
  %weight = rec.input "weight" [H/G, V] default 1.0
  %eps = rec.option "eps" default 1.0e-5
  %is_sigmoid = rec.flag "sigmoid" default false
  %width = rec.size V

  %out = rec.scan () {
    %squares = rec.contract %x, %x over V
    %mean = arith.divf %squares, %width : f32
    %padded = arith.addf %mean, %eps : f32
    %scale = math.rsqrt %padded : f32
    %unit = arith.mulf %x, %scale : f32
    %scaled = arith.mulf %unit, %weight : f32
    %sigmoid = rec.sigmoid %z
    %silu = rec.silu %z
    %gate = arith.select %is_sigmoid, %sigmoid, %silu : f32
    %y = arith.mulf %scaled, %gate : f32
    rec.yield %y
  }
  rec.output "out" [B, T, H, V] = %out like "x"
}
