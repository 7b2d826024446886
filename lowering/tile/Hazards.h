// What must come between two accesses to shared memory, and which earlier accesses are still open
// at a point of a kernel.
#pragma once

#include "lowering/tile/Accesses.h"

#include <map>

namespace recurc::tile {

/// One bit for each role of a kernel. A block has at most 32 warps, and so at most 32 roles.
using RoleSet = uint32_t;

/// An access by one op, with the way in which it is spread over threads.
struct Site : Access {
  Site(const Access &access, int role);

  /// Whether the two may touch the same bytes.
  [[nodiscard]] bool overlaps(const Site &other) const;
  [[nodiscard]] bool conflictsWith(const Site &other) const;
  /// Whether each byte that both touch is touched by one and the same warp.
  [[nodiscard]] bool staysInWarp(const Site &other) const;
  /// The same, for one thread.
  [[nodiscard]] bool staysInThread(const Site &other) const;

  int role = 0;
  /// How many warps make the access together.
  int warps = 1;
  /// Whether TMA or `wgmma` makes it, in the background and through the async proxy.
  bool isAsynchronous = false;
  /// For a load or a store: its layout, with the buffer's axes named "row" and "column". It is null
  /// for a view, whose rows and columns are not those of the alloc.
  LayoutAttr layout;
  /// Where each bit of a warp's number moves along those axes. Empty if warps share elements.
  llvm::SmallVector<Digit> warpBits;
};

/// What has happened since an access.
struct Progress {
  /// The roles all of whose warps are known to come after it.
  RoleSet orderedFor = 0;
  /// Whether the lanes of each warp that made it have met.
  bool isSynced = false;
  /// Whether it is asynchronous, and has not been waited for.
  bool isRunning = false;
  /// Whether it is a store that TMA or `wgmma` may read, and no proxy fence has followed it.
  bool lacksFence = false;
  /// Whether its role has arrived at a ring.
  bool isHandedOver = false;

  bool operator==(const Progress &) const = default;
};

/// The earlier accesses that may have happened, by the numbers of their sites.
using History = std::map<int, Progress>;

/// Where two paths meet: the accesses of either, with only the progress that both have made.
History join(History history, const History &other);

} // namespace recurc::tile
