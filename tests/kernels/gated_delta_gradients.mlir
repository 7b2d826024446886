// The gradients of the gated delta rule for every token, with chunks of 64 taken in parallel.
//
// A chunk maps the state S to S'. With G the running sum of g within the chunk, e = exp G,
// f = exp(G[63] − G), D[i, j] = exp(G[i] − G[j]) for j ≤ i, and s the scale of the queries:
//
//   W = (I + strict(β D ⊙ K Kᵀ))⁻¹      Z = V − e K S          U = W β Z
//   P = s D ⊙ Q Kᵀ                      O = s e Q S + P U      S' = e[63] S + Kᵀ f U
//
// Earlier kernels have left W, S and dS' for each chunk. Its adjoints are then:
//
//   dU = f K dS' + Pᵀ dO                dX = Wᵀ dU             dV = β dX
//   M₀ = s D ⊙ dO Uᵀ                    M₁ = −β strict(D ⊙ dX Uᵀ)
//   dQ = s e dO Sᵀ + M₀ K               dK = f U dS'ᵀ − β e dX Sᵀ + M₀ᵀ Q + (M₁ + M₁ᵀ) K
//   dβ = rowsum(dX ⊙ Z) − rowsum(strict(D ⊙ dX Uᵀ) ⊙ K Kᵀ)
//
// The gradient of g is arranged so that no large terms cancel:
//
//   E  = strict(M₀ ⊙ Q Kᵀ + M₁ ⊙ K Kᵀ)
//   dG = rowsum(s e dO ⊙ Q S − β e dX ⊙ K S) + rowsum(E) − colsum(E)
//   dg[t] = Σ(i ≥ t) dG[i] + Σ(j < t) rowsum(U ⊙ f K dS')[j] + e[63] Σ S ⊙ dS'
//
// A block takes one chunk of one key head at a time. It loops over the value heads that share those
// keys, and over their values 64 at a time, so every sum stays in an accumulator. The role "queries"
// recomputes U and owns dQ. The role "keys" recomputes dX and owns dK. T' is a second name for the
// tokens, where a matrix has them along both axes.
//
// The tensors, with K = 128:
//   q, k, dq, dk   bf16 [batch, time, key head · K]
//   v, do, dv      bf16 [batch, time, head · V]
//   w              bf16 [batch, time, head · 64]
//   s, ds          bf16 [batch · chunk · head, V, K]: Sᵀ and dS'ᵀ
//   gates          f32  [batch · chunk · head, 4 · 64]: G / ln 2, β, e and f; past the end g = β = 0
//   dg, dbeta      f32  [batch, time, head]

// Tiles. S stands for T', the source of a pair of tokens, and h for 16 bits.
!One = tensor<f32, #tile.axes<>>
!T = tensor<64xf32, #tile.axes<"T">>
!S = tensor<64xf32, #tile.axes<"T'">>
!V = tensor<64xf32, #tile.axes<"V">>
!TK = tensor<64x128xf32, #tile.axes<"T", "K">>
!TV = tensor<64x64xf32, #tile.axes<"T", "V">>
!TS = tensor<64x64xf32, #tile.axes<"T", "T'">>
!TVh = tensor<64x64xbf16, #tile.axes<"T", "V">>
!TSh = tensor<64x64xbf16, #tile.axes<"T", "T'">>
!VKh = tensor<64x64xbf16, #tile.axes<"V", "K">>
!Index = tensor<64x64xi32, #tile.axes<"T", "T'">>
!Mask = tensor<64x64xi1, #tile.axes<"T", "T'">>

// Buffers.
!bT = !tile.buffer<f32, "" 1, "T" 64>
!bS = !tile.buffer<f32, "" 1, "T'" 64>
!bV = !tile.buffer<f32, "" 1, "V" 64>
!bTK = !tile.buffer<bf16, "T" 64, "K" 128>
!bSK = !tile.buffer<bf16, "T'" 64, "K" 128>
!bVK = !tile.buffer<bf16, "V" 64, "K" 128>
!bTV = !tile.buffer<bf16, "T" 64, "V" 64>
!bSV = !tile.buffer<bf16, "T'" 64, "V" 64>
!bTS = !tile.buffer<bf16, "T" 64, "T'" 64>
!bST = !tile.buffer<bf16, "T'" 64, "T" 64>
!GatesT = !tile.buffer<f32, "" 1, "T" 256>
!GatesS = !tile.buffer<f32, "" 1, "T'" 256>

gpu.module @kernels {
gpu.func @gated_delta_gradients(
    %q_map: !llvm.ptr, %k_map: !llvm.ptr, %v_map: !llvm.ptr, %do_map: !llvm.ptr, %w_map: !llvm.ptr,
    %s_map: !llvm.ptr, %ds_map: !llvm.ptr, %gates_map: !llvm.ptr,
    %dq_map: !llvm.ptr, %dk_map: !llvm.ptr, %dv_map: !llvm.ptr,
    %dg_pointer: !llvm.ptr, %dbeta_pointer: !llvm.ptr,
    %batches: i32, %time: i32, %key_heads: i32, %group: i32, %values: i32) kernel
    attributes {tile.roles = [#tile.role<"queries", warps = 4>, #tile.role<"keys", warps = 4>,
                              #tile.role<"load", warps = 1>]} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c64 = arith.constant 64 : i32
  %c128 = arith.constant 128 : i32
  // Where each gate starts in its buffer.
  %at_G = arith.constant 0 : i32
  %at_beta = arith.constant 64 : i32
  %at_e = arith.constant 128 : i32
  %at_last_e = arith.constant 191 : i32
  %at_f = arith.constant 192 : i32

  %zero = arith.constant 0.0 : f32
  %zero_T = tile.splat %zero : f32 to !T
  %zero_V = tile.splat %zero : f32 to !V
  %zero_TK = tile.splat %zero : f32 to !TK
  %zero_TS = tile.splat %zero : f32 to !TS
  %scale = arith.constant 0.08838834764831845 : f32  // 1 / √K
  %scale_T = tile.splat %scale : f32 to !T
  %scale_TS = tile.splat %scale : f32 to !TS
  %row = tile.index "T" : !Index
  %column = tile.index "T'" : !Index
  %is_lower = arith.cmpi sge, %row, %column : !Index
  %is_strict = arith.cmpi sgt, %row, %column : !Index
  %is_upper = arith.cmpi sle, %row, %column : !Index

  %block_id = gpu.block_id x
  %grid_size = gpu.grid_dim x
  %block = arith.index_cast %block_id : index to i32
  %blocks = arith.index_cast %grid_size : index to i32
  %chunks = arith.ceildivui %time, %c64 : i32
  %heads = arith.muli %key_heads, %group : i32
  %all_chunks = arith.muli %batches, %chunks : i32
  %items = arith.muli %all_chunks, %key_heads : i32

  scf.for %item = %block to %items step %blocks : i32 {
    %key_head = arith.remui %item, %key_heads : i32
    %any_chunk = arith.divui %item, %key_heads : i32
    %batch = arith.divui %any_chunk, %chunks : i32
    %chunk = arith.remui %any_chunk, %chunks : i32
    %token = arith.muli %chunk, %c64 : i32
    %first_key = arith.muli %key_head, %c128 : i32
    %first_head = arith.muli %key_head, %group : i32
    %first_record = arith.muli %item, %group : i32

    %q = tile.alloc {ring = "chunk", slots = 2} : !bTK
    %k = tile.alloc {ring = "chunk", slots = 2} : !bTK
    tile.fetch_mapped %q_map[%first_key, %token, %batch], %q {tile.role = "load"} : !llvm.ptr to !bTK
    tile.fetch_mapped %k_map[%first_key, %token, %batch], %k {tile.role = "load"} : !llvm.ptr to !bTK
    %q_S = tile.alias %q : !bTK to !bSK
    %k_S = tile.alias %k : !bTK to !bSK

    %dQ, %dK = scf.for %member = %c0 to %group step %c1
        iter_args(%dQ_head = %zero_TK, %dK_head = %zero_TK) -> (!TK, !TK) : i32 {
      %head = arith.addi %first_head, %member : i32
      %record = arith.addi %first_record, %member : i32
      %first_w = arith.muli %head, %c64 : i32
      %first_value = arith.muli %head, %values : i32

      %w = tile.alloc {ring = "head", slots = 2} : !bTS
      %gates = tile.alloc {ring = "head", slots = 2} : !GatesT
      tile.fetch_mapped %w_map[%first_w, %token, %batch], %w {tile.role = "load"} : !llvm.ptr to !bTS
      tile.fetch_mapped %gates_map[%c0, %record], %gates {tile.role = "load"} : !llvm.ptr to !GatesT
      %w_transposed = tile.alias %w : !bTS to !bST
      %gates_S = tile.alias %gates : !GatesT to !GatesS

      // keys: Pᵀ = s Dᵀ ⊙ K Qᵀ, which stays in registers for the whole head.
      %KQ = tile.product %k, %q_S over "K" {tile.role = "keys"} : (!bTK, !bSK) -> !TS
      %p_G_T = tile.load %gates[%at_G] {tile.role = "keys"} : !GatesT to !T
      %p_G_S = tile.load %gates_S[%at_G] {tile.role = "keys"} : !GatesS to !S
      %p_earlier = tile.broadcast %p_G_T : !T to !TS
      %p_later = tile.broadcast %p_G_S : !S to !TS
      %p_log = arith.subf %p_later, %p_earlier : !TS
      %p_power = math.exp2 %p_log : !TS
      // The power may be infinite outside the triangle, so it is selected away, never multiplied.
      %Dt = arith.select %is_upper, %p_power, %zero_TS : !Mask, !TS
      %sDt = arith.mulf %Dt, %scale_TS : !TS
      %Pt_f32 = arith.mulf %KQ, %sDt : !TS
      %Pt = tile.pack %Pt_f32 : !TS to !TSh

      %dQ_values, %dOU, %dG_values, %dbeta_values, %carried, %dK_values, %dXU, %written =
          scf.for %value = %c0 to %values step %c64
          iter_args(%dQ_in = %dQ_head, %dOU_in = %zero_TS, %dG_in = %zero_T, %dbeta_in = %zero_T,
                    %carried_in = %zero_V, %dK_in = %dK_head, %dXU_in = %zero_TS,
                    %written_in = %zero_T) -> (!TK, !TS, !T, !T, !V, !TK, !TS, !T) : i32 {
        %any_value = arith.addi %first_value, %value : i32
        %s = tile.alloc {ring = "values", slots = 2} : !bVK
        %ds = tile.alloc {ring = "values", slots = 2} : !bVK
        %v = tile.alloc {ring = "values", slots = 2} : !bTV
        %do = tile.alloc {ring = "values", slots = 2} : !bTV
        tile.fetch_mapped %s_map[%c0, %value, %record], %s {tile.role = "load"} : !llvm.ptr to !bVK
        tile.fetch_mapped %ds_map[%c0, %value, %record], %ds {tile.role = "load"} : !llvm.ptr to !bVK
        tile.fetch_mapped %v_map[%any_value, %token, %batch], %v {tile.role = "load"} : !llvm.ptr to !bTV
        tile.fetch_mapped %do_map[%any_value, %token, %batch], %do {tile.role = "load"} : !llvm.ptr to !bTV
        %u = tile.alloc : !bTV
        %dx = tile.alloc : !bTV
        %du = tile.alloc : !bTV
        %eks = tile.alloc : !bTV
        %v_S = tile.alias %v : !bTV to !bSV
        %do_S = tile.alias %do : !bTV to !bSV
        %u_S = tile.alias %u : !bTV to !bSV
        %du_S = tile.alias %du : !bTV to !bSV

        // queries: dQ += s e dO Sᵀ. β Z = β (V − e K S) replaces V in its buffer. e K S waits
        // for dX in shared memory, since the registers have no room for it.
        %KS = tile.product %k, %s over "K" {tile.role = "queries"} : (!bTK, !bVK) -> !TV
        %e = tile.load %gates[%at_e] {tile.role = "queries"} : !GatesT to !T
        %beta = tile.load %gates[%at_beta] {tile.role = "queries"} : !GatesT to !T
        %se = arith.mulf %e, %scale_T : !T
        %se_TV = tile.broadcast %se : !T to !TV
        %dO = tile.load %do[%c0] {tile.role = "queries"} : !bTV to !TV
        %V_h = tile.load %v[%c0] {tile.role = "queries"} : !bTV to !TVh
        %sedO = arith.mulf %dO, %se_TV : !TV
        %sedO_h = tile.pack %sedO : !TV to !TVh
        %dQ_out = tile.product %sedO_h, %s over "V" plus %dQ_in : (!TVh, !bVK, !TK) -> !TK
        %e_TV = tile.broadcast %e : !T to !TV
        %eKS = arith.mulf %KS, %e_TV : !TV
        tile.store %eKS, %eks[%c0] : !TV to !bTV
        %V = tile.unpack %V_h : !TVh to !TV
        %Z = arith.subf %V, %eKS : !TV
        %beta_TV = tile.broadcast %beta : !T to !TV
        %betaZ = arith.mulf %Z, %beta_TV : !TV
        tile.store %betaZ, %v[%c0] : !TV to !bTV

        // keys: dU = f K dS' + Pᵀ dO
        %KdS = tile.product %k, %ds over "K" {tile.role = "keys"} : (!bTK, !bVK) -> !TV
        %f = tile.load %gates[%at_f] {tile.role = "keys"} : !GatesT to !T
        %f_TV = tile.broadcast %f : !T to !TV
        %fKdS = arith.mulf %KdS, %f_TV : !TV
        %fKdS_h = tile.pack %fKdS : !TV to !TVh
        %dU = tile.product %Pt, %do_S over "T'" plus %fKdS : (!TSh, !bSV, !TV) -> !TV
        tile.store %dU, %du[%c0] : !TV to !bTV

        // U = W β Z and dX = Wᵀ dU. Each role then needs the other's.
        %U = tile.product %w, %v_S over "T'" {tile.role = "queries"} : (!bTS, !bSV) -> !TV
        %dX = tile.product %w_transposed, %du_S over "T'" {tile.role = "keys"} : (!bST, !bSV) -> !TV
        %U_h = tile.pack %U : !TV to !TVh
        %dX_h = tile.pack %dX : !TV to !TVh
        %QS = tile.product %q, %s over "K" {tile.role = "queries"} : (!bTK, !bVK) -> !TV
        tile.store %U_h, %u[%c0] : !TVh to !bTV
        tile.store %dX_h, %dx[%c0] : !TVh to !bTV
        %k_U_h = tile.load %u[%c0] {tile.role = "keys"} : !bTV to !TVh

        // queries: dO Uᵀ, and this part of the sums over V in dG, dβ and Σ S ⊙ dS'.
        %dOU_out = tile.product %do, %u_S over "V" plus %dOU_in {tile.role = "queries"}
            : (!bTV, !bSV, !TS) -> !TS
        %q_dX_h = tile.load %dx[%c0] {tile.role = "queries"} : !bTV to !TVh
        %dX_V = tile.dot %q_dX_h, %V_h over "V" : !TVh to !T
        %eKS_h = tile.load %eks[%c0] {tile.role = "queries"} : !bTV to !TVh
        %dX_eKS = tile.dot %q_dX_h, %eKS_h over "V" : !TVh to !T
        %S_low = tile.load %s[%c0] {tile.role = "queries"} : !bVK to !VKh
        %dS_low = tile.load %ds[%c0] {tile.role = "queries"} : !bVK to !VKh
        %carried_low = tile.dot %S_low, %dS_low over "K" : !VKh to !V
        %S_high = tile.load %s[%c64] {tile.role = "queries"} : !bVK to !VKh
        %dS_high = tile.load %ds[%c64] {tile.role = "queries"} : !bVK to !VKh
        %carried_high = tile.dot %S_high, %dS_high over "K" : !VKh to !V
        %carried_both = arith.addf %carried_low, %carried_high : !V
        %carried_out = arith.addf %carried_in, %carried_both : !V
        %dO_again = tile.load %do[%c0] {tile.role = "queries"} : !bTV to !TV
        %dO_QS_terms = arith.mulf %dO_again, %QS fastmath<contract> : !TV
        %dO_QS = tile.reduce sum %dO_QS_terms along "V" : !TV to !T
        %from_output = arith.mulf %dO_QS, %se : !T
        %from_read = arith.mulf %dX_eKS, %beta : !T
        %dG_part = arith.subf %from_output, %from_read : !T
        %dG_out = arith.addf %dG_in, %dG_part : !T
        %dX_Z = arith.subf %dX_V, %dX_eKS : !T
        %dbeta_out = arith.addf %dbeta_in, %dX_Z : !T

        // keys: dX Uᵀ, and dK += f U dS'ᵀ − β e dX Sᵀ. dV leaves through the buffer of dU.
        %dXU_out = tile.product %dx, %u_S over "V" plus %dXU_in {tile.role = "keys"}
            : (!bTV, !bSV, !TS) -> !TS
        %k_e = tile.load %gates[%at_e] {tile.role = "keys"} : !GatesT to !T
        %k_beta = tile.load %gates[%at_beta] {tile.role = "keys"} : !GatesT to !T
        %k_beta_TV = tile.broadcast %k_beta : !T to !TV
        %dV = arith.mulf %dX, %k_beta_TV : !TV
        tile.store %dV, %du[%c0] : !TV to !bTV
        tile.send_mapped %du, %dv_map[%any_value, %token, %batch] rows 16 {tile.role = "keys"}
            : !bTV to !llvm.ptr
        %minus_e = arith.negf %k_e : !T
        %minus_e_TV = tile.broadcast %minus_e : !T to !TV
        %read = arith.mulf %dV, %minus_e_TV : !TV
        %read_h = tile.pack %read : !TV to !TVh
        %U_fKdS = tile.dot %k_U_h, %fKdS_h over "V" : !TVh to !T
        %written_out = arith.addf %written_in, %U_fKdS : !T
        %k_U = tile.unpack %k_U_h : !TVh to !TV
        %fU = arith.mulf %k_U, %f_TV : !TV
        %fU_h = tile.pack %fU : !TV to !TVh
        %dK_read = tile.product %read_h, %s over "V" plus %dK_in : (!TVh, !bVK, !TK) -> !TK
        %dK_out = tile.product %fU_h, %ds over "V" plus %dK_read : (!TVh, !bVK, !TK) -> !TK

        scf.yield %dQ_out, %dOU_out, %dG_out, %dbeta_out, %carried_out, %dK_out, %dXU_out,
            %written_out : !TK, !TS, !T, !T, !V, !TK, !TS, !T
      }

      %m0 = tile.alloc : !bTS
      %m1 = tile.alloc : !bTS
      %dG0_buffer = tile.alloc : !bT
      %dG1_buffer = tile.alloc : !bT
      %dbeta1_buffer = tile.alloc : !bT
      %written_buffer = tile.alloc : !bT
      %carried_buffer = tile.alloc : !bV

      // queries: M₀, and its part of E. The row sums and the column sums take the same f32 values,
      // so what should cancel between them does.
      %QK = tile.product %q, %k_S over "K" {tile.role = "queries"} : (!bTK, !bSK) -> !TS
      %q_G_T = tile.load %gates[%at_G] {tile.role = "queries"} : !GatesT to !T
      %q_G_S = tile.load %gates_S[%at_G] {tile.role = "queries"} : !GatesS to !S
      %q_later = tile.broadcast %q_G_T : !T to !TS
      %q_earlier = tile.broadcast %q_G_S : !S to !TS
      %q_log = arith.subf %q_later, %q_earlier : !TS
      %q_power = math.exp2 %q_log : !TS
      %D = arith.select %is_lower, %q_power, %zero_TS : !Mask, !TS
      %sD = arith.mulf %D, %scale_TS : !TS
      %M0 = arith.mulf %dOU, %sD : !TS
      tile.store %M0, %m0[%c0] : !TS to !bTS
      %E0_lower = arith.mulf %M0, %QK : !TS
      %E0 = arith.select %is_strict, %E0_lower, %zero_TS : !Mask, !TS
      %E0_rows = tile.reduce sum %E0 along "T'" : !TS to !T
      %E0_columns_S = tile.reduce sum %E0 along "T" : !TS to !S
      %E0_columns = tile.rename %E0_columns_S : !S to !T
      %E0_net = arith.subf %E0_rows, %E0_columns : !T
      %dG0 = arith.addf %dG_values, %E0_net : !T
      tile.store %dG0, %dG0_buffer[%c0] : !T to !bT
      %last_e = tile.load %gates[%at_last_e] {tile.role = "queries"} : !GatesT to !One
      %last_e_V = tile.broadcast %last_e : !One to !V
      %carried_decayed = arith.mulf %carried, %last_e_V : !V
      tile.store %carried_decayed, %carried_buffer[%c0] : !V to !bV

      // keys: the same for M₁. Its part of dβ is the row sum without β, so nothing is divided by β.
      %KK = tile.product %k, %k_S over "K" {tile.role = "keys"} : (!bTK, !bSK) -> !TS
      %k_G_T = tile.load %gates[%at_G] {tile.role = "keys"} : !GatesT to !T
      %k_G_S = tile.load %gates_S[%at_G] {tile.role = "keys"} : !GatesS to !S
      %k_later = tile.broadcast %k_G_T : !T to !TS
      %k_earlier = tile.broadcast %k_G_S : !S to !TS
      %k_log = arith.subf %k_later, %k_earlier : !TS
      %k_power = math.exp2 %k_log : !TS
      %strict_D = arith.select %is_strict, %k_power, %zero_TS : !Mask, !TS
      %dL = arith.mulf %dXU, %strict_D : !TS
      %head_beta = tile.load %gates[%at_beta] {tile.role = "keys"} : !GatesT to !T
      %minus_beta = arith.negf %head_beta : !T
      %minus_beta_TS = tile.broadcast %minus_beta : !T to !TS
      %M1 = arith.mulf %dL, %minus_beta_TS : !TS
      tile.store %M1, %m1[%c0] : !TS to !bTS
      %dL_KK = arith.mulf %dL, %KK : !TS
      %dbeta1 = tile.reduce sum %dL_KK along "T'" : !TS to !T
      %E1_rows = arith.mulf %dbeta1, %minus_beta : !T
      %E1 = arith.mulf %dL_KK, %minus_beta_TS : !TS
      %E1_columns_S = tile.reduce sum %E1 along "T" : !TS to !S
      %E1_columns = tile.rename %E1_columns_S : !S to !T
      %dG1 = arith.subf %E1_rows, %E1_columns : !T
      tile.store %dG1, %dG1_buffer[%c0] : !T to !bT
      tile.store %dbeta1, %dbeta1_buffer[%c0] : !T to !bT
      tile.store %written, %written_buffer[%c0] : !T to !bT

      // dQ += M₀ K      dK += M₀ᵀ Q + (M₁ + M₁ᵀ) K
      %m0_transposed = tile.alias %m0 : !bTS to !bST
      %m1_transposed = tile.alias %m1 : !bTS to !bST
      %dK_0 = tile.product %m0_transposed, %q_S over "T'" plus %dK_values : (!bST, !bSK, !TK) -> !TK
      %dK_1 = tile.product %m1, %k_S over "T'" plus %dK_0 : (!bTS, !bSK, !TK) -> !TK
      %dK_next = tile.product %m1_transposed, %k_S over "T'" plus %dK_1 : (!bST, !bSK, !TK) -> !TK
      %dQ_next = tile.product %m0, %k_S over "T'" plus %dQ_values : (!bTS, !bSK, !TK) -> !TK

      // queries: dg and dβ. Row t of one matrix holds all the terms of dg[t].
      %dG0_source = tile.alias %dG0_buffer : !bT to !bS
      %dG1_source = tile.alias %dG1_buffer : !bT to !bS
      %written_source = tile.alias %written_buffer : !bT to !bS
      %carried_source = tile.alias %carried_buffer : !bV to !bS
      %dG0_S = tile.load %dG0_source[%c0] {tile.role = "queries"} : !bS to !S
      %dG1_S = tile.load %dG1_source[%c0] {tile.role = "queries"} : !bS to !S
      %written_S = tile.load %written_source[%c0] {tile.role = "queries"} : !bS to !S
      %carried_S = tile.load %carried_source[%c0] {tile.role = "queries"} : !bS to !S
      %dG_S = arith.addf %dG0_S, %dG1_S : !S
      %if_later = arith.addf %dG_S, %carried_S : !S
      %if_earlier = arith.addf %written_S, %carried_S : !S
      %if_later_TS = tile.broadcast %if_later : !S to !TS
      %if_earlier_TS = tile.broadcast %if_earlier : !S to !TS
      %dg_terms = arith.select %is_upper, %if_later_TS, %if_earlier_TS : !Mask, !TS
      %dg = tile.reduce sum %dg_terms along "T'" : !TS to !T
      %q_dbeta1 = tile.load %dbeta1_buffer[%c0] {tile.role = "queries"} : !bT to !T
      %dbeta = arith.subf %dbeta_values, %q_dbeta1 : !T

      %first_token = arith.muli %batch, %time : i32
      %first_token_i64 = arith.extui %first_token : i32 to i64
      %head_i64 = arith.extui %head : i32 to i64
      %stride = arith.extui %heads : i32 to i64
      %batch_offset = arith.muli %first_token_i64, %stride : i64
      %offset = arith.addi %batch_offset, %head_i64 : i64
      %dg_window = tile.window %dg_pointer[%offset] ["T"] origins(%token) sizes(%time) strides(%stride)
          {vectorAxis = "", width = 1 : i32} : !llvm.ptr to !tile.window<f32>
      %dbeta_window = tile.window %dbeta_pointer[%offset] ["T"] origins(%token) sizes(%time) strides(%stride)
          {vectorAxis = "", width = 1 : i32} : !llvm.ptr to !tile.window<f32>
      tile.write %dg, %dg_window : !T to !tile.window<f32>
      tile.write %dbeta, %dbeta_window : !T to !tile.window<f32>

      scf.yield %dQ_next, %dK_next : !TK, !TK
    }

    // dQ and dK leave through the buffers of Q and K.
    tile.store %dQ, %q[%c0] : !TK to !bTK
    tile.store %dK, %k[%c0] : !TK to !bTK
    tile.send_mapped %q, %dq_map[%first_key, %token, %batch] rows 16 {tile.role = "queries"}
        : !bTK to !llvm.ptr
    tile.send_mapped %k, %dk_map[%first_key, %token, %batch] rows 16 {tile.role = "keys"}
        : !bTK to !llvm.ptr
  }
  gpu.return
}
}
