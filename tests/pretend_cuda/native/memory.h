// Device memory is host memory that is labelled with a device, and counted.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <map>
#include <mutex>

#include "contexts.h"

namespace pretend {

class DeviceMemory : public c10::DeviceAllocator {
 public:
  // Makes `bytes` of host memory the current device's.
  c10::DataPtr adopt(c10::DataPtr memory, size_t bytes) {
    open_context(current_device);
    void* address = memory.get();
    // CUDA's allocator hands out multiples of 512 bytes.
    auto* block = new Block{this, std::move(memory), int64_t(bytes + 511) / 512 * 512, current_device};
    count(block->device, block->bytes);
    return {address, block, release, c10::Device(c10::kCUDA, current_device)};
  }

  c10::DataPtr allocate(size_t bytes) override { return adopt(c10::GetCPUAllocator()->allocate(bytes), bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = allocated[device];
    return stats;
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex);
    allocated[device].reset_peak();
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}

 private:
  struct Block {
    DeviceMemory* owner;
    c10::DataPtr memory;
    int64_t bytes;
    c10::DeviceIndex device;
  };

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    block->owner->count(block->device, -block->bytes);
  }

  void count(c10::DeviceIndex device, int64_t bytes) {
    std::lock_guard lock(mutex);
    bytes > 0 ? allocated[device].increase(bytes) : allocated[device].decrease(-bytes);
  }

  std::mutex mutex;
  c10::CachingAllocator::Stat allocated[DEVICES];
};

// Only pinned memory can be copied to while the host goes on.
class PinnedMemory : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    // Torch uses any context that is open, and opens the current device's if there is none.
    if (process_with_contexts != getpid()) open_context(current_device);
    auto memory = c10::GetCPUAllocator()->allocate(bytes + 1);
    void* address = memory.get();
    std::lock_guard lock(mutex);
    blocks.emplace(address, std::move(memory));
    return {address, address, release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }

  static bool holds(const void* address) {
    std::lock_guard lock(mutex);
    return blocks.contains(address);
  }

 private:
  static void release(void* address) {
    std::lock_guard lock(mutex);
    blocks.erase(address);
  }

  static inline std::mutex mutex;
  static inline auto& blocks = *new std::map<const void*, c10::DataPtr>;
};

// Never destroyed, since tensors may outlive this library's statics.
inline auto& device_memory = *new DeviceMemory;
inline auto& pinned_memory = *new PinnedMemory;

}  // namespace pretend
