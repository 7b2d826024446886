// The outline of a map's kernel: its roles, its loops, and its loads.
#include "lowering/emit/Kernels.h"
#include "lowering/emit/map/MapEmitter.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

using schedule::KeySum;

/// The name and the warps of each MapRole.
constexpr std::array<std::pair<llvm::StringLiteral, int>, 5> kRoles{{{"load", 1},
                                                                     {"gates", 1},
                                                                     {"pairs", kWarpsInWarpgroup},
                                                                     {"keys", kWarpsInWarpgroup},
                                                                     {"sums", 1}}};

} // namespace

MapEmitter::MapEmitter(KernelBuilder &kernel, const schedule::MapProblem &problem,
                       const schedule::MapSteps &steps, const schedule::MapSchedule &schedule)
    : DecayEmitter(kernel, problem.chunk), problem(problem), steps(steps), schedule(schedule),
      key(problem.key), row(problem.row),
      atom(kernel.target.instructionFor(problem.operand, problem.allowsTf32)->atom),
      bySlice(problem.dividesKeys() ? byKey(problem.chunk) : byToken(key, schedule.slice)),
      byPiece(byToken(key, schedule.piece())), byPanel(byToken(row, schedule.panel)),
      bySource(byToken(kSource, problem.chunk)), byLane(tokensInLanes()),
      byBlock(byKey(schedule::kBlockTokens)) {
  b.setListener(this);
}

void MapEmitter::notifyOperationInserted(Operation *op, OpBuilder::InsertPoint) {
  if (isa<tile::TileDialect>(op->getDialect()) &&
      !isa<tile::AllocOp, tile::AliasOp, tile::ColumnsOp, tile::WindowOp>(op))
    op->setAttr(tile::kRoleAttribute, b.getStringAttr(kRoles[currentRole].first));
}

void MapEmitter::run() {
  SmallVector<Attribute> roles;
  for (auto [name, warps] : kRoles)
    roles.push_back(tile::RoleAttr::get(b.getContext(), b.getStringAttr(name), warps));
  kernel.function->setAttr(tile::kRolesAttribute, b.getArrayAttr(roles));
  Frame &frame = kernel.frame;
  int slices = schedule.slices(problem);
  Value strips = frame.size(kStripCount), heads = b.div(frame.headCount(), strips);
  Value allHeads = b.widen(frame.headCount());
  // Neighbouring blocks take one chunk at a time, so what they share of it is read from L2.
  auto takeItem = [&](Value item) {
    firstKey = b.mul(b.rem(item, slices), schedule.slice);
    Value strip = b.div(item, slices), firstHead = b.mul(b.rem(strip, strips), heads);
    kernel.sequence = frame.workItem(b.div(strip, strips));
    Value headInCall = b.add(b.mul(b.widen(kernel.sequence.index), allHeads), b.widen(firstHead));
    Value count = b.min(kernel.sequence.length, 1), markedHeads = b.widen(heads);
    // The sequences that are not repeated have no marks.
    if (Value isLive = std::exchange(kernel.sequence.isLive, {})) {
      count = b.select(isLive, count, b.i32(0));
      markedHeads = b.select(isLive, markedHeads, b.i64(0));
    }
    count = ifMarked(headInCall, markedHeads, count);
    // An empty span has no states. A ring cannot be in a branch, so this is a loop of up to one
    // step.
    scopedLoop(b.i32(0), count, 1, {}, [&](Value, ValueRange) {
      emitStrip(firstHead, heads);
      return Code::Values();
    });
    b.when(b.equal(kernel.sequence.length, 0), [&] { writeEmptySums(firstHead, heads); });
  };
  if (!problem.hasRoles) {
    auto overflow = cast<BlockArgument>(frame.argument({Argument::Kind::Pointer, kSaved}));
    kernel.function->setAttr(tile::kOverflowArgumentAttribute,
                             b.getI64IntegerAttr(overflow.getArgNumber()));
  }
  if (problem.isCareful) {
    kernel.function->setAttr(tile::kCarefulAttribute, b.getUnitAttr());
    frame.kernel.waitsAtStart = true;
  }
  if (!kernel.target.has(kWarpRoles)) {
    frame.kernel.grid = {{kStripCount}, frame.workItems()};
    frame.kernel.gridMultiplier = slices;
    return takeItem(kernel.lastBlockIndex());
  }
  // A block that stays on its SM keeps its rings full from one item to the next.
  frame.kernel.grid = {{kProcessorCount}};
  Value spans = frame.firstSpan(frame.size(kSequenceCount), problem.chunk);
  Value items = b.mul(b.mul(spans, strips), slices);
  if (frame.func->hasAttr(plan::kRepeatedAttribute))
    items = ifAnyRepeated(items);
  else
    items = ifMarked(b.i64(0), b.mul(b.widen(frame.size(kSequenceCount)), allHeads), items);
  b.loop(kernel.lastBlockIndex(), items, frame.size(kProcessorCount), takeItem);
}

Value MapEmitter::ifAnyRepeated(Value count) {
  Frame &frame = kernel.frame;
  auto addSequence = [&](Value index, ValueRange sofar) {
    return Code::Values{b.select(frame.isRepeated(index), count, sofar.front())};
  };
  return b.loop(b.i32(0), frame.size(kSequenceCount), 1, b.i32(0), addSequence).front();
}

Value MapEmitter::ifMarked(Value firstHead, Value heads, Value count) {
  SmallVector<plan::BufferOp> buffers = kernel.findBuffers(kMarksPrefix);
  if (buffers.empty())
    return count;
  // Each iteration of the loop below costs a round trip to memory. This many marks cover a usual
  // call in one iteration.
  constexpr int kMarksInStep = 2048;
  enter(MapRole::Gates);
  StringAttr word = b.getStringAttr("word");
  auto layout = LayoutAttr::cyclic(b.getContext(), {{word, kMarksInStep}}, /*warps=*/1);
  Value sum = splat(0, layout.without(word));
  for (plan::BufferOp marks : buffers) {
    int64_t warps = cast<plan::CountAttr>(marks.getShape().getValue().back()).getDivisor();
    Value end = b.mul(b.add(firstHead, heads), warps);
    auto addMarks = [&](Value first, ValueRange sofar) {
      Value size = b.narrow(b.min(b.sub(end, first), kMarksInStep));
      Value window = kernel.wordWindow(kernel.addressOf(marks), first, size, /*width=*/1);
      Value tile = b.make<tile::ReadOp>(layout.tileOf(b.getF32Type()), window);
      Value total = b.make<tile::ReduceOp>(sum.getType(), tile::Combiner::Sum, tile,
                                           word.getValue(), /*scratch=*/nullptr);
      return Code::Values{b.addf(sofar.front(), total)};
    };
    sum = b.loop(b.mul(firstHead, warps), end, kMarksInStep, sum, addMarks).front();
  }
  Value marked = b.make<tile::ScalarOp>(b.getF32Type(), sum);
  return b.select(b.make<arith::CmpFOp>(arith::CmpFPredicate::OGT, marked, b.f32(0)), count,
                  b.i32(0));
}

/// A pair of keys and readers that all heads of a strip share, as Mamba-2's, is computed once and
/// kept in registers. A warpgroup that has borrowed registers has room for one such pair. With two,
/// as in a delta rule, the map is slower than if each head computes them while it waits. Null
/// unless there is exactly one.
chunk::PairOp MapEmitter::findPairOfStrip() {
  auto isShared = [&](Value x) {
    return problem.isStoredOperand(x) && problem.periodOf(x) == MapPeriod::Strip;
  };
  auto pairs = llvm::filter_to_vector(problem.loop.getOps<chunk::PairOp>(), [&](chunk::PairOp x) {
    return llvm::all_of(x->getOperands(), isShared);
  });
  return atom == tile::Atom::Warpgroup && pairs.size() == 1 ? pairs.front() : nullptr;
}

void MapEmitter::emitStrip(Value firstHead, Value heads) {
  origins()[kTime] = b.i32(0);
  origins()[kHead] = firstHead;
  fetch("strip", MapPeriod::Strip);
  if (chunk::PairOp pair = findPairOfStrip()) {
    enter(MapRole::Pairs);
    emit(pair, bySource);
  }
  enter(MapRole::Keys);
  clearStripSums();
  Code::Values sums;
  for (const KeySum &sum : steps.keySums)
    if (sum.spansStrip)
      sums.push_back(splat(0, bySlice));
  // The sums that span the strip come first among the steps' sums.
  sums = scopedLoop(firstHead, b.add(firstHead, heads), 1, sums, [&](Value head, ValueRange sofar) {
    origins()[kHead] = head;
    enter(problem.roleOfKeySums);
    Code::Values all(sofar);
    while (all.size() < steps.keySums.size())
      all.push_back(splat(0, bySlice));
    all = emitHead(all);
    all.resize(sofar.size());
    return all;
  });
  writeStripSums(sums);
}

Code::Values MapEmitter::emitHead(Code::Values keySums) {
  origins()[key] = firstKey;
  if (problem.dividesKeys())
    readInvariants(problem.roleOfKeySums);
  else
    fetch("head", MapPeriod::Head);
  for (const MapStep &step : steps.gates)
    take(step);
  takeStepsBeforeSweep();
  ringOfSums.clear();
  keySums = emitSweep(keySums);
  takeStepsAfterSweep();
  if (problem.dividesKeys()) {
    // The last head frees its slot only as it ends. The panels are loaded first, so that they do
    // not wait for that.
    fetch("head", MapPeriod::Head);
    takeBlocks(keySums);
    return keySums;
  }
  enter(MapRole::Keys);
  // One sum may be a term of another, which then comes earlier in the list.
  for (auto [sum, tile] : llvm::reverse(llvm::zip(steps.keySums, keySums))) {
    tile = finishKeySum(sum, tile);
    if (!sum.spansStrip)
      remember(sum.value, tile);
  }
  writeKeyOutputs(keySums);
  return keySums;
}

void MapEmitter::takeStepsBeforeSweep() {
  auto storesKeys = [&](const MapStep &x) {
    return x.kind == MapStep::Kind::Operand && problem.shapeOf(x.value) == MapShape::ByKey;
  };
  for (ArrayRef<MapStep> rest = steps.before; !rest.empty();) {
    ArrayRef<MapStep> together = rest.take_while(storesKeys);
    if (together.empty()) {
      take(rest.consume_front());
      continue;
    }
    storeKeyOperands(llvm::map_to_vector(together, [](const MapStep &x) { return x.value; }));
    ringOfSums.clear();
    rest = rest.drop_front(together.size());
  }
  // The sweep needs the registers. A pair costs only a product to compute again, so of the matrices
  // only the decays are kept.
  forgetTilesOfPairs([](Operation *op) { return isa<chunk::BetweenOp>(op); });
}

void MapEmitter::forgetTilesOfPairs(function_ref<bool(Operation *)> isKept) {
  for (auto &[entry, tile] : scopes.back().tiles) {
    auto [value, layout, tag, owner] = entry;
    // A tile with a tag is derived from the value, as a decay is from its factor.
    if (owner == static_cast<int>(MapRole::Pairs) && tag == 0 && !isKept(value.getDefiningOp()))
      tile = {};
  }
}

void MapEmitter::takeStepsAfterSweep() {
  // The sums along the rows come first, and each role hands its own over in one ring.
  ArrayRef<MapStep> rowSums = ArrayRef(steps.after).take_while([&](const MapStep &x) {
    return x.kind == MapStep::Kind::Vector && problem.sumsRows(x.value);
  });
  SmallVector<Value> tiles;
  for (const MapStep &step : rowSums) {
    enter(problem.roleOfVector(step.value));
    tiles.push_back(computeVector(step.value));
  }
  for (auto [step, tile] : llvm::zip(rowSums, tiles)) {
    enter(problem.roleOfVector(step.value));
    vectors[step.value] = storeVector(tile, "sums_of_" + kRoles[currentRole].first.str());
  }
  for (const MapStep &step : llvm::drop_begin(steps.after, rowSums.size())) {
    take(step);
    // A matrix times a vector takes as many registers to keep as instructions to compute again.
    forgetTilesOfPairs([&](Operation *op) {
      return problem.shapeOf(op->getResult(0)) == MapShape::Invariant ||
             isa<chunk::PairOp, chunk::BetweenOp, chunk::ComposeOp>(op);
    });
  }
}

Code::Values MapEmitter::emitSweep(Code::Values keySums) {
  SmallVector<Value> rowSums;
  Code::Values starts = keySums;
  for (const MapStep &step : steps.sweep) {
    if (step.kind != MapStep::Kind::Accumulate)
      continue;
    rowSums.push_back(step.value);
    starts.push_back(startRowSum(step.value));
  }
  auto emitPanel = [&](Value firstRow, ValueRange sofar) {
    origins()[row] = firstRow;
    fetch("panel", MapPeriod::Panel);
    Code::Values next(sofar);
    size_t index = keySums.size();
    auto takeAll = [&](ArrayRef<MapStep> some) {
      for (const MapStep &step : some) {
        if (step.kind == MapStep::Kind::Accumulate) {
          next[index] = addPanel(step.value, next[index]);
          ++index;
        } else {
          take(step);
        }
      }
    };
    // A role that has all the products starts them first, and computes its vectors while they run.
    ArrayRef<MapStep> early = ArrayRef(steps.sweep).take_until([&](const MapStep &x) {
      return problem.dividesKeys() && problem.shapeOf(x.value) == MapShape::Vector;
    });
    takeAll(early);
    enter(problem.roleOfKeySums);
    for (auto [sum, tile] : llvm::zip(steps.keySums, next))
      for (Value term : sum.sweptTerms)
        tile = addTerm(tile, term, bySlice);
    takeAll(ArrayRef(steps.sweep).drop_front(early.size()));
    return next;
  };
  Code::Values results = scopedLoop(b.i32(0), problem.rows, schedule.panel, starts, emitPanel);
  for (auto [sum, tile] : llvm::zip(rowSums, llvm::drop_begin(results, keySums.size())))
    swept[sum] = tile;
  results.resize(keySums.size());
  return results;
}

void MapEmitter::take(const MapStep &step) {
  std::string lastRing = std::exchange(ringOfSums, "");
  switch (step.kind) {
  case MapStep::Kind::Vector: {
    enter(problem.roleOfVector(step.value));
    // Vectors that the sums store one after another share a ring.
    std::string ring = role() == MapRole::Sums && !lastRing.empty() ? lastRing : newRing();
    vectors[step.value] = storeVector(computeVector(step.value), ring);
    if (role() == MapRole::Sums)
      ringOfSums = ring;
    break;
  }
  case MapStep::Kind::Invariant:
    storeInvariant(step.value);
    break;
  case MapStep::Kind::Decay:
    storeDecay(step.value);
    break;
  case MapStep::Kind::Operand:
    storeOperand(step.value);
    break;
  case MapStep::Kind::Output:
    writeOutput(step.output, step.value);
    break;
  case MapStep::Kind::Accumulate: // The sweep carries its sum.
    break;
  }
}

void MapEmitter::fetch(StringRef ring, MapPeriod period) {
  enter(MapRole::Load);
  SmallVector<Value> wanted =
      llvm::filter_to_vector(steps.inputs, [&](Value x) { return problem.periodOf(x) == period; });
  int slots = schedule.slotsOf(period, problem, steps);
  for (Value input : wanted) {
    BufferType type = schedule.bufferOf(input, problem.elementOf(input), problem);
    inputs[input] = tile::AllocOp::create(b, type, ring, slots);
  }
  // Every buffer has all the angles, and all the keys unless the map divides them.
  Origins corner;
  for (Axis axis : {kTime, kHead, row})
    corner[axis] = origins()[axis];
  if (problem.dividesKeys())
    corner[key] = firstKey;
  auto copyAll = [&](bool isWholeChunk) {
    for (Value input : wanted) {
      if (!problem.dividesKeys() || problem.shapeOf(input) != MapShape::ByKey) {
        copyInput(input, inputs[input], corner, isWholeChunk);
        continue;
      }
      for (int block = 0; block < schedule::kBlocksInChunk; ++block) {
        Origins ofBlock = corner;
        ofBlock[kTime] = b.i32(int64_t{block} * schedule::kBlockTokens);
        Value part = columnsOf(inputs[input], byBlock, b.i32(int64_t{block} * schedule.slice));
        copyInput(input, part, ofBlock, isWholeChunk);
      }
    }
  };
  if (wanted.empty() || !schedule.usesTma || !kernel.frame.isRagged())
    return copyAll(/*isWholeChunk=*/true);
  // TMA fills with zeros only past the end of the tensor. In a sequence's short last chunk it would
  // load the next sequence's tokens as padding.
  b.when(
      b.equal(kernel.sequence.length, problem.chunk), [&] { copyAll(/*isWholeChunk=*/true); },
      [&] { copyAll(/*isWholeChunk=*/false); });
}

void MapEmitter::copyInput(Value input, Value buffer, const Origins &corner, bool isWholeChunk) {
  BoundTensor tensor(input.getDefiningOp());
  auto type = cast<BufferType>(buffer.getType());
  if (schedule.usesTma && tensor.isMappableAlong(type.getColumnAxis()) &&
      (isWholeChunk || tensor.isPerSpan())) {
    auto [map, coordinates] = kernel.box(tensor, type, corner, type.getRows());
    tile::FetchMappedOp::create(b, map, coordinates, buffer, nullptr, Value());
  } else {
    Value window = kernel.window(tensor, corner);
    tile::FetchOp::create(b, window, buffer);
  }
}

LogicalResult emitMap(plan::VariantOp variant, plan::MapAttr attribute, const Target &target) {
  FuncOp func = variant.getFunction();
  if (!plan::precisionOf(func) || !target.multiplies(plan::precisionOf(func).getOperand()))
    return emitError(func.getLoc(), "this map has no precision that the target multiplies");
  schedule::MapProblem problem(func, target);
  schedule::MapSteps steps(problem);
  if (steps.obstacle)
    return emitError(steps.obstacle->location, steps.obstacle->reason);
  if (problem.chunk != kMapTokens ||
      (attribute.getTma() && !(target.has(kTma) && problem.hasRoles)) ||
      (problem.dividesKeys() && attribute.getSlice() != schedule::kDividedSlice))
    return variant.emitOpError("has a schedule that does not suit its map and the target");
  schedule::MapSchedule schedule = schedule::MapSchedule::of(attribute);
  // `tile-split-roles` sets the size of the block.
  KernelBuilder kernel(variant, kernelName(variant, problem.isCareful ? "careful" : "map"),
                       kWarpSize, target);
  MapEmitter(kernel, problem, steps, schedule).run();
  return kernel.finish();
}

} // namespace recurc::emit
