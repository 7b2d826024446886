#define VMA_IMPLEMENTATION
#include "runtime/vulkan/Allocator.h"
