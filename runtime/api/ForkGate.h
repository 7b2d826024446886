// Makes `fork` safe while other threads use the library.
//
// A forked child has only the thread that forked. Any lock that another thread held at that moment,
// in the kernel cache, in LLVM or around a static's initializer, would stay locked in the child
// forever. So `fork` waits until no other thread is inside the library, and keeps them out until it
// returns.
#pragma once

namespace recurc::runtime {

/// Marks this thread as inside the library while it lives. It may be nested.
class InsideLibrary {
public:
  InsideLibrary();
  InsideLibrary(const InsideLibrary &) = delete;
  ~InsideLibrary();
};

} // namespace recurc::runtime
