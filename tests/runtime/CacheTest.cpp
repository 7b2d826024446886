#include "tests/runtime/Fixture.h"

#include <atomic>
#include <fstream>
#include <thread>

using namespace recurc;
namespace fs = std::filesystem;

class Cache : public RuntimeTest {
protected:
  /// Runs the kernel too, and returns where it came from.
  std::string origin(const std::vector<int64_t> &shape = {1, 3, 1, 4}, const Config &config = {}) {
    Ones data(shape);
    PreparedKernel kernel = spec.prepare(data.tensors, config);
    kernel.launch(data.tensors);
    EXPECT_NE(data.out.back(), 0);
    return planOf(kernel)["origin"];
  }

  /// As a new process would find it.
  void forgetMemory() {
    setenv("RECURC_CACHE_DIR", (folder / "none").c_str(), 1);
    clearCache();
    setenv("RECURC_CACHE_DIR", folder.c_str(), 1);
  }
};

TEST_F(Cache, KeepsKernelsInMemoryAndOnDisk) {
  EXPECT_EQ(origin(), "compiler");
  EXPECT_EQ(origin(), "memory");
  forgetMemory();
  EXPECT_EQ(origin(), "disk");
  clearCache();
  EXPECT_EQ(origin(), "compiler");
}

TEST_F(Cache, IgnoresBatchLengthAndHeads) {
  origin();
  for (int64_t tokens : {1, 17, 1000})
    EXPECT_EQ(origin({tokens % 5 + 1, tokens, tokens % 3 + 1, 4}), "memory");
}

TEST_F(Cache, TellsApartWhatChangesTheCode) {
  origin();
  EXPECT_EQ(origin({1, 3, 1, 5}), "compiler");
  EXPECT_EQ(origin({1, 3, 1, 4}, Config().setNumber("scale", 1 + 1e-12)), "compiler");
  EXPECT_EQ(origin({1, 3, 1, 4}, Config().f64()), "compiler");
  EXPECT_EQ(origin({1, 3, 1, 4}, Config().setNumber("scale", 1)), "memory");
  spec = Spec::parse("sum.mlir", std::string(kRunningSum) + "\n");
  EXPECT_EQ(origin(), "compiler");
}

TEST_F(Cache, RebuildsDamagedEntries) {
  origin();
  fs::path entry = fs::directory_iterator(folder)->path();
  for (uintmax_t size : {fs::file_size(entry) - 1, uintmax_t{10}, uintmax_t{0}}) {
    fs::resize_file(entry, size);
    forgetMemory();
    EXPECT_EQ(origin(), "compiler");
  }
  forgetMemory();
  EXPECT_EQ(origin(), "disk");
}

TEST_F(Cache, RunsWithoutAWritableFolderAndSaysSo) {
  std::ofstream(folder / "file") << "not a folder";
  setenv("RECURC_CACHE_DIR", (folder / "file" / "cache").c_str(), 1);
  EXPECT_NE(planOf(spec.prepare(Ones({1, 3, 1, 4}).tensors))["cache_problem"], "");
  EXPECT_EQ(origin(), "memory");
}

TEST_F(Cache, FallsBackToTheXdgFolder) {
  unsetenv("RECURC_CACHE_DIR");
  setenv("XDG_CACHE_HOME", folder.c_str(), 1);
  origin();
  EXPECT_FALSE(fs::is_empty(folder / "recurc"));
}

TEST_F(Cache, CompilesEachKernelOnceForManyThreads) {
  std::atomic<int> compilations = 0;
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (int i = 0; i < 8; ++i)
    threads.emplace_back([&, i] { compilations += origin({1, 3, 1, 4 + i % 2}) == "compiler"; });
  threads.clear();
  EXPECT_EQ(compilations, 2);
}
