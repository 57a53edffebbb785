// Each device has a random stream of its own, which the CPU's kernels borrow.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <optional>
#include <vector>

#include "contexts.h"

namespace pretend {

struct DeviceGenerator : at::CPUGeneratorImpl {
  // Setting the seed or the state, even to what it was, makes cuDNN's RNNs draw a new seed for their dropout.
  // See no_reset_rnn_state_ in ATen/cuda/CUDAGeneratorImpl.cpp.
  bool resets_rnn_state = true;

  explicit DeviceGenerator(c10::DeviceIndex device) { device_ = c10::Device(c10::kCUDA, device); }

  void set_current_seed(uint64_t seed) override {
    CPUGeneratorImpl::set_current_seed(seed);
    resets_rnn_state = true;
  }

  void set_state(const c10::TensorImpl& state) override {
    CPUGeneratorImpl::set_state(state);
    resets_rnn_state = true;
  }
};

inline auto& default_generators = *new std::vector<at::Generator>;

// While this lives, the CPU's default generator has the stream of a device's.
class BorrowedStream {
 public:
  explicit BorrowedStream(at::Generator generator) : generator(std::move(generator)) {
    TORCH_CHECK(this->generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
    exchange();
  }

  ~BorrowedStream() { exchange(); }

 private:
  void exchange() {
    auto* device = generator.get<at::CPUGeneratorImpl>();
    auto* host = at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
    auto engine = device->engine();
    auto next_float = device->next_float_normal_sample();
    auto next_double = device->next_double_normal_sample();
    device->set_engine(host->engine());
    device->set_next_float_normal_sample(host->next_float_normal_sample());
    device->set_next_double_normal_sample(host->next_double_normal_sample());
    host->set_engine(engine);
    host->set_next_float_normal_sample(next_float);
    host->set_next_double_normal_sample(next_double);
  }

  at::Generator generator;
};

}  // namespace pretend
