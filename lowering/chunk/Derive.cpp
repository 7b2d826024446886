// The chunked form of a step   S ← f ⊙ S + Σ_w k_w u_wᵀ,   where one u may read the decayed state:
// u = x − Sᵀa. Over a chunk, a read by r of the state at each token is
//     read(r) = (r ⊙ prefix f) S + Σ_w pair(r, k_w) U_w,
// so that U = (I + strict pair(a, k))⁻¹ (X − the rest of read(a)), and
//     S ← total f ⊙ S + Σ_w (k_w ⊙ suffix f)ᵀ U_w.
#include "lowering/chunk/LinearForm.h"
#include "lowering/chunk/Passes.h"
#include "lowering/rec/Algebra.h"

using namespace mlir;
using recurc::chunk::Span;
using recurc::chunk::Triangle;

namespace recurc {
namespace {

/// The terms of the next state that share their factors along the key axis.
struct Write {
  Factors keyFactors;
  Terms given, recalled;
  Value key, update;
};

class Derivation {
public:
  Derivation(rec::FuncOp func, rec::ScanOp scan, rec::Axis key, rec::Axis row)
      : scan(scan), axes(func), b(scan, axes), forms(scan, axes, key), key(key), row(row) {}

  std::optional<Obstacle> run() {
    loop = b.startLoop<chunk::LoopOp>(scan, scan.getNumResults());
    SmallVector<Value> yielded;
    if (analyze() && solveWrites()) {
      yielded.push_back(nextState());
      forms.stopAtNextState();
      for (Value output : scan.getYieldedOutputs())
        yielded.push_back(lower(output));
    }
    if (obstacle) {
      loop.erase();
      return obstacle;
    }
    rec::YieldOp::create(b, yielded);
    scan.replaceAllUsesWith(loop);
    scan.erase();
    return std::nullopt;
  }

private:
  bool block(Operation *op, const Twine &reason) {
    if (!obstacle)
      obstacle = Obstacle{op->getLoc(), reason.str()};
    return false;
  }

  bool hasOnly(const Factors &factors, rec::Axis axis) {
    return llvm::all_of(factors, [&](auto *x) { return x->axes.features().within({axis}); });
  }

  /// Sorts the terms of the next state into the decay and the writes.
  bool analyze() {
    std::optional<Terms> terms = forms.expand(scan.getNextStates()[0]);
    if (!terms) {
      obstacle = forms.obstacle;
      return false;
    }
    Terms kept;
    for (Term term : *terms) {
      if (term.base != Term::Base::One && !term.isRead) {
        if (!hasOnly(term.factors, key))
          return block(term.origin, "the decay varies along " + axes.name(row) +
                                        ", which reads of the state do not sum over");
        kept.push_back(term);
        continue;
      }
      auto [keyFactors, others] = splitBy(term.factors, key);
      if (!hasOnly(keyFactors, key) || !hasOnly(others, row))
        return block(term.origin, "this write is not an outer product of two vectors");
      if (term.isRead && !hasOnly(others, key))
        return block(term.origin, "what this reads is fed back with a weight that varies along " +
                                      axes.name(row));
      auto write = std::ranges::find(writes, keyFactors, &Write::keyFactors);
      if (write == writes.end())
        write = writes.insert(write, {keyFactors});
      term.factors = others;
      (term.isRead ? write->recalled : write->given).push_back(term);
    }
    if (kept.empty())
      return block(&scan.getBody()->back(), "the next state does not carry the last one over");
    if (kept.size() == 1 && !kept[0].isNegative) {
      decayFactors = kept[0].factors;
      decay = product(decayFactors);
    } else { // as in S − g ⊙ S
      decay = sum(kept, [&](const Term &term) { return b.orOne(product(term.factors)); });
      isDecayASum = true;
    }
    return true;
  }

  /// Takes the decay out of a read of the previous state, which makes it a read of the decayed one.
  bool takeDecayFrom(Term &read) {
    bool isTaken = !isDecayASum;
    for (const Factor *factor : decayFactors) {
      Factors &from = factor->axes.has(key) ? read.reader : read.factors;
      auto found = llvm::find(from, factor);
      isTaken &= found != from.end();
      if (found != from.end())
        from.erase(found);
    }
    return isTaken || block(read.origin, "this reads the state before its decay");
  }

  bool solveWrites() {
    Write *fedBack = nullptr;
    for (Write &write : writes) {
      write.key = b.orOne(product(write.keyFactors));
      write.update = sum(write.given, [&](const Term &x) { return b.orOne(product(x.factors)); });
      if (write.recalled.empty())
        continue;
      if (fedBack != nullptr)
        return block(write.recalled[0].origin, "reads are fed back into more than one write");
      fedBack = &write;
    }
    if (fedBack == nullptr)
      return true;
    for (Term &term : fedBack->recalled) {
      term.isNegative = !term.isNegative;
      if (!takeDecayFrom(term))
        return false;
    }
    Value eraser = sum(fedBack->recalled, [&](const Term &term) {
      Value reader = product(term.reader);
      return b.orOne(b.mul(product(term.factors), reader));
    });
    Value given = std::exchange(fedBack->update, Value());
    Value residual = b.sub(given, read(eraser, Triangle::Strict));
    Value inverse = b.make<chunk::InverseOp>(pair(Triangle::Strict, eraser, fedBack->key));
    fedBack->update = b.make<chunk::MatmulOp>(inverse, residual);
    return true;
  }

  Value over(Span span) { return decay ? b.make<chunk::DecayOp>(span, decay) : Value(); }
  Value pair(Triangle triangle, Value reader, Value writer) {
    return b.make<chunk::PairOp>(triangle, reader, writer, axes.name(key), decay);
  }

  /// Counts the writes whose updates are known.
  Value read(Value reader, Triangle triangle) {
    Value result = b.contract(b.mul(reader, over(Span::Prefix)), loop.getStates()[0], key);
    for (const Write &write : writes)
      if (write.update)
        result =
            b.add(result, b.make<chunk::MatmulOp>(pair(triangle, reader, write.key), write.update));
    return result;
  }

  Value nextState() {
    Value next = b.mul(over(Span::Total), loop.getStates()[0]);
    for (const Write &write : writes)
      next =
          b.add(next, b.contract(b.mul(write.key, over(Span::Suffix)), write.update, rec::kTime));
    return next;
  }

  Value sum(const Terms &terms, function_ref<Value(const Term &)> magnitude) {
    Value total;
    for (const Term &term : terms)
      total = term.isNegative ? b.sub(total, magnitude(term)) : b.add(total, magnitude(term));
    return total;
  }

  Value product(Factors factors) {
    // Factors with fewer axes go first, which keeps the partial products small.
    std::ranges::sort(factors, {},
                      [](const Factor *x) { return std::pair(x->axes.size(), x->rank); });
    Value result;
    for (const Factor *factor : factors) {
      Value value = factor->kind == Factor::Kind::Dot
                        ? b.contract(product(factor->summed), Value(), key)
                        : copy(factor->value);
      if (factor->kind == Factor::Kind::Reciprocal)
        value = b.make<arith::DivFOp>(b.number(1), value);
      result = b.mul(result, value);
    }
    return result;
  }

  /// The same op in the chunk's loop, on the lowered operands.
  Value copy(Value value) {
    if (value.getParentBlock() != scan.getBody())
      return value;
    if (Value known = lowered.lookupOrNull(value))
      return known;
    Operation *op = value.getDefiningOp();
    for (Value operand : op->getOperands())
      lowered.map(operand, lower(operand));
    return b.clone(*op, lowered)->getResult(0);
  }

  /// An output may be any function of reads.
  Value lower(Value value) {
    if (!forms.dependsOnState(value) || lowered.contains(value))
      return copy(value);
    std::optional<Terms> terms = forms.expand(value);
    if (!terms) {
      Operation *op = value.getDefiningOp();
      auto isMatrix = [&](Value x) {
        return forms.dependsOnState(x) && rec::AxisSet{key, row}.within(axes.of(x));
      };
      if (llvm::any_of(op->getOperands(), isMatrix) && !obstacle)
        obstacle = forms.obstacle;
      return obstacle ? value : copy(value);
    }
    Value result = sum(*terms, [&](Term term) {
      if (term.base == Term::Base::One)
        return b.orOne(product(term.factors));
      bool isNext = term.base == Term::Base::Next;
      if (!term.isRead)
        block(term.origin, "an output needs the whole state at each token");
      else if (!isNext)
        takeDecayFrom(term);
      Value found =
          read(b.orOne(product(term.reader)), isNext ? Triangle::Lower : Triangle::Strict);
      return b.mul(product(term.factors), found);
    });
    lowered.map(value, result);
    return result;
  }

  rec::ScanOp scan;
  chunk::LoopOp loop;
  rec::AxisAnalysis axes;
  Algebra b;
  LinearForms forms;
  rec::Axis key, row;
  Factors decayFactors;
  bool isDecayASum = false;
  Value decay;
  std::vector<Write> writes;
  IRMapping lowered;
  std::optional<Obstacle> obstacle;
};

} // namespace

std::optional<Obstacle> deriveChunks(rec::FuncOp func) {
  auto scan = cast<rec::ScanOp>(rec::findRecurrence(func));
  rec::AxisAnalysis axes(func);
  if (scan.getInits().size() != 1)
    return Obstacle{scan.getLoc(), "only a step with one state is chunked"};
  SmallVector<rec::Axis> sides = axes.of(scan.getStates()[0]).features().list();
  if (sides.size() != 2)
    return Obstacle{scan.getLoc(), "the state is not a matrix, so there are no matrix products"};

  // The key axis is the one that the first read sums over. Without a read, either may serve.
  LinearForms forms(scan, axes, sides[0]);
  for (auto sum : scan.getOps<rec::ContractOp>()) {
    rec::Axis axis = axes.axis(sum.getAxis());
    if (forms.dependsOnState(sum) && llvm::is_contained(sides, axis))
      return Derivation(func, scan, axis, sides[axis == sides[0] ? 1 : 0]).run();
  }
  if (!Derivation(func, scan, sides[0], sides[1]).run())
    return std::nullopt;
  return Derivation(func, scan, sides[1], sides[0]).run();
}

} // namespace recurc
