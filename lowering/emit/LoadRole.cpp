#include "lowering/emit/Role.h"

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
      b.when(b.atLeast(chunk, schedule.slots), [&] {
        tile::AwaitOp::create(b, chunked.freed, b.sub(chunk, schedule.slots),
                              /*reclaims=*/schedule.usesTma);
      });
      if (!schedule.usesTma || !kernel.frame.isRagged()) {
        fill(chunk, schedule.usesTma);
      } else { // A map clips at the end of the tensor, not of the sequence.
        Value isWhole = b.atLeast(b.sub(kernel.sequence.length, origins()[kTime]), problem.chunk);
        b.when(isWhole, [&] { fill(chunk, true); }, [&] { fill(chunk, false); });
      }
      return Code::Values();
    });
  }

private:
  void fill(Value chunk, bool mayUseMaps) {
    bool fetches = false;
    for (auto [input, place] : buffers.inputs) {
      BoundTensor tensor(input.getDefiningOp());
      if (mayUseMaps && tensor.binding.getMappable() && tensor.binding.getAlignment() == 16 &&
          tensor.binding.getUnitAxis() == place.type.getColumnAxis()) {
        fetchMapped(tensor, place, chunk);
        continue;
      }
      Value window = kernel.window(tensor, origins());
      tile::FetchOp::create(b, window, view(place));
      fetches = true;
    }
    tile::ArriveOp::create(b, chunked.loaded, chunk, fetches, false);
  }

  void fetchMapped(const BoundTensor &tensor, Placement place, Value chunk) {
    Argument map{.kind = Argument::Kind::TensorMap,
                 .tensor = tensor.name,
                 .swizzleBytes = place.type.panelRowBytes()};
    Code::Values coordinates;
    auto addAxis = [&](Axis axis, int box, Value coordinate) {
      map.mapAxes.push_back(axes.name(axis).str());
      map.box.push_back(box);
      coordinates.push_back(coordinate ? coordinate : b.i32(0));
    };
    Axis columns = axes.axis(place.type.getColumnAxis());
    addAxis(columns, place.type.panelColumns(), origins()[columns]);
    if (axes.of(tensor.dims).has(kHead))
      addAxis(kHead, 1, kernel.frame.headEntry(tensor, origins()[kHead]));
    for (auto dim : tensor.dims.getAsRange<DimAttr>())
      if (dim.getPick().isFixed())
        addAxis(axes.axis(dim.getAxis()), 1, b.i32(dim.getPick().distance));
    addAxis(kTime, problem.chunk,
            b.add(b.add(kernel.sequence.start, origins()[kTime]), tensor.token().distance));
    addAxis(kBatch, 1, kernel.sequence.batch);
    Value argument = kernel.frame.argument(map);
    tile::FetchMappedOp::create(b, argument, coordinates, view(place), chunked.loaded, chunk);
  }

  LayoutAttr layoutFor(AxisSet) override { return {}; }
};

} // namespace

void emitLoadRole(ChunkedKernel &chunked) { LoadRole(chunked).run(); }

} // namespace recurc::emit
