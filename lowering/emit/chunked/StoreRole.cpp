// The store role: one warp that sends the outputs which the scan has left in a slot, by TMA. That
// takes a sixth of the shared memory bandwidth that the scan's own loads and stores would. A scan
// warp could send its rows itself, but would then wait for a proxy fence in every chunk.
#include "lowering/emit/chunked/Role.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

class StoreRole : public Role {
public:
  using Role::Role;

  void run() {
    forEachChunk([&](Value step, bool mayUseMaps) {
      tile::AwaitOp::create(b, chunked.scanned, step);
      for (int head = 0; head < schedule.heads; ++head) {
        enterHead(b.i32(head));
        for (auto [output, buffer] : buffers.stored) {
          if (mayUseMaps)
            send(cast<OutputOp>(output), buffer);
          else
            copy(cast<OutputOp>(output), buffer);
        }
      }
      arrive(chunked.freed, step);
    });
  }

private:
  void send(OutputOp output, ChunkBuffer buffer) {
    auto [map, coordinates] =
        kernel.box(BoundTensor(output), buffer.type, origins(), problem.chunk);
    tile::SendMappedOp::create(b, view(buffer), map, coordinates, problem.chunk);
  }

  void copy(OutputOp output, ChunkBuffer buffer) {
    scopedLoop(b.i32(0), schedule.rows, kRowsPerWarp, {}, [&](Value column, ValueRange) {
      origins()[row] = b.add(origins()[row], column);
      copyToOutput(output, view(buffer), column);
      return Code::Values();
    });
  }

  LayoutAttr layoutFor(AxisSet) override { return {}; }
};

} // namespace

void emitStoreRole(ChunkedKernel &chunked) { StoreRole(chunked).run(); }

} // namespace recurc::emit
