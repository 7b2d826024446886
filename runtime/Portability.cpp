// LLVM refers to arc4random, which glibc gained in 2.36. With a definition of its own, the library
// also loads on 2.35.
#include <cstdint>
#include <unistd.h>

extern "C" __attribute__((visibility("hidden"))) uint32_t ownArc4random() __asm__("arc4random");

uint32_t ownArc4random() {
  uint32_t bits = 0;
  return getentropy(&bits, sizeof bits) == 0 ? bits : 0;
}
