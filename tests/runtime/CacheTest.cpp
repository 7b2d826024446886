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

TEST_F(Cache, KeepsATuningForCallsOfAboutItsShape) {
  auto isTuned = [&](int64_t tokens, int64_t heads, const Config &config = {}) {
    Ones data({1, tokens, heads, 4});
    PreparedKernel kernel = spec.prepare(data.tensors, config);
    size_t bytes = kernel.workspaceBytes(data.tensors);
    DeviceBuffer workspace(kCpu, bytes);
    kernel.launch(data.tensors, nullptr, workspace.data(), bytes);
    EXPECT_EQ(data.out.back(), static_cast<float>(tokens));
    EXPECT_EQ(planOf(kernel)["steps"][0]["segmented"], planOf(kernel)["tuned"]);
    return planOf(kernel)["tuned"].get<bool>();
  };
  Ones tuned({1, 500, 2, 4});
  spec.cacheTuning(tuned.tensors, Config().segments(2));
  EXPECT_TRUE(isTuned(300, 2));
  EXPECT_FALSE(isTuned(600, 2));
  EXPECT_FALSE(isTuned(300, 1));
  EXPECT_FALSE(isTuned(300, 2, Config().segments(1)));
  spec.cacheTuning(tuned.tensors, Config());
  EXPECT_FALSE(isTuned(300, 2));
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

TEST_F(Cache, IsPrivateAndIgnoresWhatOthersCouldHaveWritten) {
  setenv("RECURC_CACHE_DIR", (folder /= "new").c_str(), 1);
  origin();
  fs::path entry = fs::directory_iterator(folder)->path();
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(entry).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  fs::permissions(entry, fs::perms::others_write, fs::perm_options::add);
  forgetMemory();
  EXPECT_EQ(origin(), "compiler");
  folder = folder.parent_path();
}

TEST_F(Cache, IgnoresAnEntryUnderAnotherName) {
  origin({1, 3, 1, 5});
  fs::path other = fs::directory_iterator(folder)->path();
  origin();
  for (const fs::directory_entry &entry : fs::directory_iterator(folder))
    if (entry.path() != other)
      fs::copy_file(other, entry.path(), fs::copy_options::overwrite_existing);
  forgetMemory();
  EXPECT_EQ(origin(), "compiler");
}

TEST_F(Cache, DropsWhatWasUsedLongestAgo) {
  auto scaled = [&](double scale) {
    return origin({1, 3, 1, 4}, Config().setNumber("scale", scale));
  };
  scaled(3);
  uintmax_t bytes = fs::directory_iterator(folder)->file_size();
  setenv("RECURC_CACHE_BYTES", std::to_string(bytes * 5 / 2).c_str(), 1);
  scaled(5);
  for (const fs::directory_entry &entry : fs::directory_iterator(folder))
    fs::last_write_time(entry, entry.last_write_time() - std::chrono::hours(1));
  forgetMemory();
  EXPECT_EQ(scaled(3), "disk");
  scaled(7);
  unsetenv("RECURC_CACHE_BYTES");
  forgetMemory();
  EXPECT_EQ(scaled(3), "disk");
  EXPECT_EQ(scaled(5), "compiler");
}
