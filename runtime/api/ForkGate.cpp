#include "runtime/api/ForkGate.h"

#include <pthread.h>

namespace recurc::runtime {
namespace {

/// A reader-writer lock: each library call holds it as a reader, and a fork as the writer. It
/// prefers writers, so that threads which compile one kernel after another cannot starve a fork.
constexpr pthread_rwlock_t kOpenGate = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
pthread_rwlock_t gate = kOpenGate;

/// How many library calls this thread is inside. Only the outermost takes the lock.
thread_local int depth = 0;

// A GPU driver may fork to run a helper program, from within one of the library's calls. That
// thread already holds the lock as a reader, so taking it as the writer would deadlock. The
// handlers skip such a fork, which is safe because its child never returns to the library.
void closeGate() {
  if (depth == 0)
    pthread_rwlock_wrlock(&gate);
}

void openGateInParent() {
  if (depth == 0)
    pthread_rwlock_unlock(&gate);
}

/// The child resets the lock instead of unlocking it, because the lock's state still counts the
/// parent's waiting threads, which do not exist in the child.
void openGateInChild() {
  if (depth == 0)
    gate = kOpenGate;
}

[[gnu::constructor]] void watchForks() {
  pthread_atfork(closeGate, openGateInParent, openGateInChild);
}

} // namespace

InsideLibrary::InsideLibrary() {
  if (depth++ == 0)
    pthread_rwlock_rdlock(&gate);
}

InsideLibrary::~InsideLibrary() {
  if (--depth == 0)
    pthread_rwlock_unlock(&gate);
}

} // namespace recurc::runtime
