// The load role: one warp that copies each chunk's input tiles into the next slot of the ring, by
// TMA where it can and otherwise by `cp.async`.
#include "lowering/emit/chunked/Role.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

class LoadRole : public Role {
public:
  using Role::Role;

  void run() {
    scopedLoop(b.i32(0), chunked.chunks, 1, {}, [&](Value chunk, ValueRange) {
      enterChunk(chunk);
      // Wait until the chunk that last had this slot is done with it.
      b.when(b.atLeast(chunk, schedule.slots),
             [&] { tile::AwaitOp::create(b, chunked.freed, b.sub(chunk, schedule.slots)); });
      if (!schedule.usesTma || !kernel.frame.isRagged()) {
        fill(chunk, /*mayUseMaps=*/schedule.usesTma);
      } else {
        // TMA fills with zeros only past the end of the tensor. In a sequence's short last chunk it
        // would load the next sequence's tokens as padding.
        Value isWhole = b.atLeast(b.sub(kernel.sequence.length, origins()[kTime]), problem.chunk);
        b.when(
            isWhole, [&] { fill(chunk, /*mayUseMaps=*/true); },
            [&] { fill(chunk, /*mayUseMaps=*/false); });
      }
      return Code::Values();
    });
  }

private:
  void fill(Value chunk, bool mayUseMaps) {
    bool fetches = false;
    for (auto [input, buffer] : buffers.inputs) {
      BoundTensor tensor(input.getDefiningOp());
      if (mayUseMaps && tensor.isMappableAlong(buffer.type.getColumnAxis())) {
        auto [map, coordinates] = kernel.box(tensor, buffer.type, origins(), problem.chunk);
        tile::FetchMappedOp::create(b, map, coordinates, view(buffer), chunked.loaded, chunk);
        continue;
      }
      Value window = kernel.window(tensor, origins());
      tile::FetchOp::create(b, window, view(buffer));
      fetches = true;
    }
    tile::ArriveOp::create(b, chunked.loaded, chunk, fetches);
  }

  LayoutAttr layoutFor(AxisSet) override { return {}; }
};

} // namespace

void emitLoadRole(ChunkedKernel &chunked) { LoadRole(chunked).run(); }

} // namespace recurc::emit
