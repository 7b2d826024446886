#include "dialect/tile/TileOps.h"

#include "mlir/AsmParser/AsmParser.h"

#include <gtest/gtest.h>
#include <map>

using namespace mlir;
using namespace recurc::tile;

namespace {

class Layout : public testing::Test {
protected:
  Layout() { context.loadDialect<TileDialect>(); }

  LayoutAttr parse(const std::string &digits) {
    return cast_if_present<LayoutAttr>(parseAttribute("#tile.layout<" + digits + ">", &context));
  }

  /// Where one register of one thread lies along an axis.
  static int position(LayoutAttr layout, int thread, int number, StringAttr axis) {
    int sum = layout.coordinate(number, axis);
    for (auto [index, bit] : llvm::enumerate(layout.getThreads()))
      if (bit.axis == axis && (thread >> index & 1) != 0)
        sum += bit.stride;
    return sum;
  }

  /// Expects each element along T and K to be in this many registers of the layout's threads.
  void expectCopies(LayoutAttr layout, int copies) {
    std::map<std::pair<int, int>, int> counts;
    for (int thread = 0; thread < 1 << layout.getThreads().size(); ++thread)
      for (int number = 0; number < layout.registerCount(); ++number)
        ++counts[{position(layout, thread, number, t), position(layout, thread, number, k)}];
    EXPECT_EQ(std::ssize(counts), layout.extent(t) * layout.extent(k));
    for (auto [element, count] : counts)
      EXPECT_EQ(count, copies);
  }

  MLIRContext context{MLIRContext::Threading::DISABLED};
  StringAttr t = StringAttr::get(&context, "T"), k = StringAttr::get(&context, "K");
};

TEST_F(Layout, TheWorkedExampleHolds) {
  LayoutAttr layout = LayoutAttr::fragment(t, 16, k, 16);
  EXPECT_EQ(layout, parse("[K 2 by 1, T 2 by 8, K 2 by 8], "
                          "[K 2 by 2, K 2 by 4, T 2 by 1, T 2 by 2, T 2 by 4]"));
  EXPECT_EQ(position(layout, 22, 5, t), 5);
  EXPECT_EQ(position(layout, 22, 5, k), 13);
  EXPECT_EQ(layout.without(k), parse("[T 2 by 8], [*, *, T 2 by 1, T 2 by 2, T 2 by 4]"));
}

// The PTX manual's table for an accumulator of wgmma.
TEST_F(Layout, AWarpgroupsFragmentIsAnAccumulator) {
  LayoutAttr layout = LayoutAttr::fragment(t, 64, k, 128, 4);
  ASSERT_EQ(layout.registerCount(), 64);
  for (int thread = 0; thread < 128; ++thread) {
    for (int i = 0; i < 64; ++i) {
      EXPECT_EQ(position(layout, thread, i, t), thread / 32 * 16 + i / 2 % 2 * 8 + thread % 32 / 4);
      EXPECT_EQ(position(layout, thread, i, k), i / 4 * 8 + thread % 4 * 2 + i % 2);
    }
  }
}

TEST_F(Layout, FragmentsHoldEachElementOnce) {
  for (int warps : {1, 2, 4, 8}) {
    for (int blocks : {1, 2, 3}) {
      LayoutAttr layout = LayoutAttr::fragment(t, 16 * warps * blocks, k, 48, warps);
      EXPECT_TRUE(layout.isFragment());
      EXPECT_EQ(layout.warps(), warps);
      EXPECT_EQ(layout.rowsPerWarp(), 16 * blocks);
      EXPECT_EQ(layout.rowAxis(), t);
      EXPECT_EQ(layout.columnAxis(), k);
      expectCopies(layout, 1);
    }
  }
}

TEST_F(Layout, OtherLayoutsAreNotFragments) {
  EXPECT_FALSE(LayoutAttr::fragment(t, 16, k, 16).without(t).isFragment());
  EXPECT_FALSE(LayoutAttr::cyclic(&context, {{t, 64}, {k, 64}}, 1).isFragment());
  EXPECT_FALSE(parse("[K 2 by 1, T 2 by 8, K 2 by 8], "
                     "[K 2 by 2, K 2 by 4, T 2 by 1, T 2 by 2, T 2 by 4, *]")
                   .isFragment());
}

TEST_F(Layout, CyclicLayoutsRepeatElementsOnlyIfTheyMust) {
  EXPECT_EQ(LayoutAttr::cyclic(&context, {{t, 6}, {k, 4}}, 1),
            parse("[T 3 by 2], [K 2 by 1, K 2 by 2, T 2 by 1, *, *]"));
  expectCopies(LayoutAttr::cyclic(&context, {{t, 6}, {k, 4}}, 1), 4);
  expectCopies(LayoutAttr::cyclic(&context, {{t, 12}, {k, 96}}, 4), 1);
  expectCopies(LayoutAttr::cyclic(&context, {}, 2), 64);
}

TEST_F(Layout, FindInvertsCoordinate) {
  LayoutAttr layout = LayoutAttr::fragment(t, 96, k, 48, 2);
  for (int i = 0; i < layout.registerCount(); ++i)
    EXPECT_EQ(layout.find([&](StringAttr axis) { return layout.coordinate(i, axis); }), i);
  // These are in another lane, past the end, and before the start.
  for (int column : {2, 48, -1})
    EXPECT_EQ(layout.find([&](StringAttr axis) { return axis == k ? column : 0; }), -1);
}

TEST_F(Layout, AProjectionGivesEachThreadItsOwnRows) {
  LayoutAttr matrix = LayoutAttr::fragment(t, 64, k, 32, 4), rows = matrix.without(k);
  for (int thread = 0; thread < 128; ++thread) {
    for (int i = 0; i < matrix.registerCount(); ++i) {
      int source = rows.find([&](StringAttr axis) { return matrix.coordinate(i, axis); });
      EXPECT_EQ(position(rows, thread, source, t), position(matrix, thread, i, t));
    }
  }
  expectCopies(rows, 4);
}

TEST_F(Layout, ScatteringSharesTotalsOutAmongLanes) {
  LayoutAttr matrix = LayoutAttr::fragment(t, 16, k, 64);
  expectCopies(matrix.without(t), 8);
  expectCopies(matrix.scattered(t), 1);
  EXPECT_EQ(matrix.scattered(t).registerCount(), 2);
  // Four totals a lane are too few for three lane bits.
  expectCopies(LayoutAttr::fragment(t, 16, k, 16).scattered(t), 2);
}

TEST_F(Layout, RenamingCanSwapAxes) {
  EXPECT_EQ(LayoutAttr::fragment(t, 32, k, 16).renamed({t, k}, {k, t}),
            LayoutAttr::fragment(k, 32, t, 16));
}

TEST_F(Layout, RunsAreNeighboursInOneThread) {
  LayoutAttr layout = parse("[K 12 by 1, T 2 by 8], [T 2 by 1]");
  EXPECT_EQ(layout.runLength(k, 8), 4);
  EXPECT_EQ(layout.runLength(t, 8), 1);
}

TEST_F(Layout, ATileHasItsAxesInOrderOfName) {
  RankedTensorType tile = LayoutAttr::fragment(t, 16, k, 32).tileOf(Float32Type::get(&context));
  EXPECT_EQ(tile.getShape(), (ArrayRef<int64_t>{32, 16}));
  EXPECT_EQ(shapeOf(tile), (Shape{{k, 32}, {t, 16}}));
}

TEST_F(Layout, BadDigitsDoNotParse) {
  ScopedDiagnosticHandler quiet(&context, [](Diagnostic &) { return success(); });
  for (const char *digits : {"[K 1 by 1], []", "[K 2 by 0], []", "[], [K 4 by 1]", "[*], []",
                             "[], [*, *, *, *, *, *, *, *, *, *, *]"})
    EXPECT_FALSE(parse(digits)) << digits;
}

} // namespace
