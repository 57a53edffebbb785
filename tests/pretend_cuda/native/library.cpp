// Fills the places that torch keeps for its CUDA library, and gives Python the few functions that it needs.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include "choices.h"
#include "operators.h"

namespace pretend {

using c10::Device, c10::DeviceIndex, c10::Stream;

// See c10/cuda/impl/CUDAGuardImpl.h. An event is the number of the launch that recorded it.
struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return {c10::kCUDA, current_device}; }
  void setDevice(Device device) const override { set_device(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = device.index(); }
  void synchronizeDevice(DeviceIndex) const override { queue.wait("the device"); }

  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice()); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override { queue.wait("a stream"); }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    visit(stream.device_index());
    *event = reinterpret_cast<void*>(queue.launch());
  }

  void destroyEvent(void* event, DeviceIndex device) const noexcept override {
    if (event && !is_in_bad_fork()) visit(device);
  }

  void block(void*, const Stream&) const override {}
  bool queryEvent(void* event) const override { return queue.poll(reinterpret_cast<int64_t>(event)); }
  void synchronizeEvent(void* event) const override { queue.wait_for(reinterpret_cast<int64_t>(event), "an event"); }

  // Going back opens a context on the thread's own device, which on a new thread is GPU 0.
  void visit(DeviceIndex device) const { setDevice(exchangeDevice({c10::kCUDA, device})); }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard)

}  // namespace pretend

namespace at {

// See ATen/cuda/detail/CUDAHooks.cpp. Torch looks this class up by its name.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  std::string showConfig() const override { return "  - Pretend CUDA\n"; }

  bool hasCuDNN() const override { return true; }
  bool compiledWithCuDNN() const override { return true; }
  bool supportsBFloat16RNNWithCuDNN() const override { return true; }
  long versionCuDNN() const override { return 91300; }
  long versionRuntimeCuDNN() const override { return 91300; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }

  int getNumGPUs() const override { return pretend::DEVICES; }
  DeviceIndex deviceCount() const override { return pretend::DEVICES; }
  DeviceIndex current_device() const override { return pretend::current_device; }
  DeviceIndex getCurrentDevice() const override { return pretend::current_device; }
  bool hasPrimaryContext(DeviceIndex device) const override { return pretend::has_context[device]; }

  bool isPinnedPtr(const void* address) const override { return pretend::PinnedMemory::holds(address); }
  Allocator* getPinnedMemoryAllocator() const override { return &pretend::pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &pretend::device_memory; }

  const Generator& getDefaultGenerator(DeviceIndex device) const override {
    return pretend::default_generators.at(device < 0 ? pretend::current_device : device);
  }

  // The first for each device is its default. runtime.py makes those, so that Python has them too.
  Generator getNewGenerator(DeviceIndex device) const override {
    auto generator = make_generator<pretend::DeviceGenerator>(device);
    if (pretend::default_generators.size() < pretend::DEVICES) pretend::default_generators.push_back(generator);
    return generator;
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

namespace pretend {

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>());
}

// The CPU's kernels for sparse tensors serve as they are, but for one in kernels.py.
TORCH_LIBRARY_IMPL(aten, SparseCUDA, library) {
  for (auto& op : c10::Dispatcher::singleton().getRegistrationsForDispatchKey(c10::DispatchKey::SparseCPU)) {
    std::string name = toString(op);
    if (name.starts_with("aten::") && name != "aten::add.out") {
      library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_as_is<c10::DispatchKey::SparseCPU>>());
    }
  }
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("copy_", copy);
  for (auto* name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_as_is<c10::DispatchKey::CPU>>());
  }
}

// Gloo stands in for NCCL. A CPU build's refuses CUDA tensors, so it is given their twins.
TORCH_LIBRARY_IMPL(c10d, CUDA, library) {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  c10::WarningUtils::WarningHandlerGuard overriding_kernels(&silence);
  for (auto& op : c10::Dispatcher::singleton().getRegistrationsForDispatchKey(c10::DispatchKey::CUDA)) {
    std::string name = toString(op);
    if (name.starts_with("c10d::")) library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_host>());
  }
}

extern "C" {

void start() {
  c10::SetAllocator(c10::kCUDA, &device_memory);
  serve_choices();
}

// A fallback gives way to an operator's kernel for all devices, and this does not.
void always_run_on_host(const char* name) {
  static auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_host>());
}

int device_count() { return DEVICES; }
int get_device() { return current_device; }
int in_bad_fork() { return is_in_bad_fork(); }
int context_is_open(int device) { return has_context[device]; }
void move_to_device(int device, int opens_context) {
  if (opens_context) open_context(device);
  current_device = device;
}

int get_sync_debug_mode() { return static_cast<int>(queue.mode); }
void set_sync_debug_mode(int mode) { queue.mode = static_cast<SyncDebugMode>(mode); }
void launch() { queue.launch(); }

int take_rnn_reset(int device) {
  return std::exchange(default_generators[device].get<DeviceGenerator>()->resets_rnn_state, false);
}

}  // extern "C"

}  // namespace pretend
