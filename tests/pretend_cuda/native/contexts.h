// Each thread has a current device, which is 0 until it picks another. The first work on a device opens a context
// there, which on a GPU takes hundreds of megabytes for good. See c10/cuda/CUDAFunctions.cpp.
#pragma once

#include <c10/core/Device.h>
#include <unistd.h>

#include <atomic>

namespace pretend {

constexpr c10::DeviceIndex DEVICES = 2;
inline thread_local c10::DeviceIndex current_device = 0;
inline std::atomic<bool> has_context[DEVICES];
inline std::atomic<pid_t> process_with_contexts = 0;

inline bool is_in_bad_fork() {
  return process_with_contexts != 0 && process_with_contexts != getpid();
}

inline void open_context(c10::DeviceIndex device) {
  TORCH_CHECK(0 <= device && device < DEVICES, "CUDA error: invalid device ordinal");
  TORCH_CHECK(!is_in_bad_fork(), "CUDA error: initialization error, in a forked process");
  process_with_contexts = getpid();
  has_context[device] = true;
}

// Torch calls cudaSetDevice, which opens the context, only if the device changes.
inline void set_device(c10::DeviceIndex device) {
  if (device != current_device) {
    open_context(device);
    current_device = device;
  }
}

}  // namespace pretend
