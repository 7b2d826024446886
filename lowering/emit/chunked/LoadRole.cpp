// The load role: one warp that copies each chunk's input tiles into the next slot of the ring, by
// TMA where it can and otherwise by `cp.async`.
#include "lowering/emit/chunked/Role.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

/// TMA needs a tensor's address and strides to be multiples of this many bytes.
constexpr int kTmaAlignment = 16;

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
      if (mayUseMaps && tensor.binding.getMappable() &&
          tensor.binding.getAlignment() == kTmaAlignment &&
          tensor.binding.getUnitAxis() == buffer.type.getColumnAxis()) {
        fetchMapped(tensor, buffer, chunk);
        continue;
      }
      Value window = kernel.window(tensor, origins());
      tile::FetchOp::create(b, window, view(buffer));
      fetches = true;
    }
    tile::ArriveOp::create(b, chunked.loaded, chunk, fetches);
  }

  /// Describes the tensor by a tensor map, innermost axis first, and starts its copy by TMA.
  void fetchMapped(const BoundTensor &tensor, ChunkBuffer buffer, Value chunk) {
    Argument map{.kind = Argument::Kind::TensorMap,
                 .tensor = tensor.name,
                 .swizzleBytes = buffer.type.panelRowBytes()};
    Code::Values coordinates;
    auto addAxis = [&](Axis axis, int box, Value coordinate) {
      map.mapAxes.push_back(axes.name(axis).str());
      map.box.push_back(box);
      coordinates.push_back(coordinate ? coordinate : b.i32(0));
    };
    Axis columns = axes.axis(buffer.type.getColumnAxis());
    addAxis(columns, buffer.type.panelColumns(), origins()[columns]);
    if (axes.of(tensor.dims).has(kHead))
      addAxis(kHead, 1, kernel.frame.headEntry(tensor, origins()[kHead]));
    for (auto dim : tensor.dims.getAsRange<DimAttr>())
      if (dim.getPick().isFixed())
        addAxis(axes.axis(dim.getAxis()), 1, b.i32(dim.getPick().distance));
    addAxis(kTime, problem.chunk,
            b.add(b.add(kernel.sequence.start, origins()[kTime]), tensor.token().distance));
    addAxis(kBatch, 1, kernel.sequence.batch);
    Value argument = kernel.frame.argument(map);
    tile::FetchMappedOp::create(b, argument, coordinates, view(buffer), chunked.loaded, chunk);
  }

  LayoutAttr layoutFor(AxisSet) override { return {}; }
};

} // namespace

void emitLoadRole(ChunkedKernel &chunked) { LoadRole(chunked).run(); }

} // namespace recurc::emit
