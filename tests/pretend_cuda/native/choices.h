// Torch's attention and RNNs ask the CUDA build which operator to call. These answer as it does on an A100.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/RNN.h>
#include <ATen/native/transformers/attention.h>

namespace pretend {

using at::Tensor, at::TensorList;

// See ATen/native/transformers/cuda/sdp_utils.cpp.
inline int64_t choose_attention(
    const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask,
    double /*dropout*/, bool is_causal, std::optional<double> /*scale*/, bool enable_gqa) {
  bool is_plain = true;
  for (const Tensor& each : {query, key, value}) {
    is_plain = is_plain && each.dim() == 4 && each.sym_stride(-1) == 1 && each.sym_size(0) == query.sym_size(0);
  }
  bool is_half = c10::isReducedFloatingType(query.scalar_type());
  bool has_mask = mask.has_value() && mask->defined();
  bool same_heads = is_plain && query.sym_size(1) == key.sym_size(1);
  bool fits_half = is_plain && is_half && (same_heads || enable_gqa) && query.sym_size(-1) <= 256;
  int64_t alignment = is_half ? 8 : 4;
  bool is_aligned = query.sym_size(-1) % alignment == 0 && value.sym_size(-1) % alignment == 0;

  auto& context = at::globalContext();
  for (at::SDPBackend backend : context.sDPPriorityOrder()) {
    bool serves = false;
    if (backend == at::SDPBackend::flash_attention) {
      serves = context.userEnabledFlashSDP() && fits_half && !has_mask && query.sym_size(-1) == value.sym_size(-1) &&
          (!is_causal || query.sym_size(-2) == key.sym_size(-2));
    } else if (backend == at::SDPBackend::efficient_attention) {
      serves = context.userEnabledMemEfficientSDP() && same_heads && is_aligned && query.scalar_type() != at::kDouble;
    } else if (backend == at::SDPBackend::cudnn_attention) {
      serves = context.userEnabledCuDNNSDP() && fits_half && is_aligned && !(has_mask && mask->requires_grad());
    } else if (backend == at::SDPBackend::math) {
      serves = context.userEnabledMathSDP();
    }
    if (serves) return static_cast<int64_t>(backend);
  }
  TORCH_CHECK(false, "No available kernel. Aborting execution.");
}

// Hands a call of torch.lstm or its like to `through_cudnn` in recurrent.py. A `mode` is cuDNN's number for the cell.
inline std::vector<Tensor> through_cudnn(
    int64_t mode, const Tensor& input, std::optional<Tensor> batch_sizes, TensorList states, TensorList weights,
    bool has_biases, int64_t layers, double dropout, bool train, bool bidirectional, bool batch_first = false) {
  torch::jit::Stack stack{mode, input, batch_sizes, states, weights, has_biases, layers, dropout, train, bidirectional, batch_first};
  c10::Dispatcher::singleton().findSchemaOrThrow("pretend_cuda::through_cudnn", "").callBoxed(stack);
  return stack[0].toTensorVector();
}

template <int64_t mode, typename Stub, typename PackedStub>
void serve_rnn(Stub& stub, PackedStub& packed_stub) {
  stub.set_cuda_dispatch_ptr([](Tensor& output, Tensor& hy, const Tensor& input, const Tensor& hx, auto... rest) {
    auto results = through_cudnn(mode, input, {}, hx, rest...);
    output = results[0], hy = results[1];
  });
  packed_stub.set_cuda_dispatch_ptr(
      [](Tensor& output, Tensor& hy, const Tensor& input, const Tensor& sizes, const Tensor& hx, auto... rest) {
        auto results = through_cudnn(mode, input, sizes, hx, rest...);
        output = results[0], hy = results[1];
      });
}

inline void serve_choices() {
  using namespace at::native;
  _fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
  serve_rnn<0>(rnn_relu_cudnn_stub, rnn_relu_packed_cudnn_stub);
  serve_rnn<1>(rnn_tanh_cudnn_stub, rnn_tanh_packed_cudnn_stub);
  serve_rnn<3>(gru_cudnn_stub, gru_packed_cudnn_stub);
  lstm_cudnn_stub.set_cuda_dispatch_ptr([](Tensor& output, Tensor& hy, Tensor& cy, const Tensor& input, auto... rest) {
    auto results = through_cudnn(2, input, {}, rest...);
    output = results[0], hy = results[1], cy = results[2];
  });
  lstm_packed_cudnn_stub.set_cuda_dispatch_ptr(
      [](Tensor& output, Tensor& hy, Tensor& cy, const Tensor& input, const Tensor& sizes, auto... rest) {
        auto results = through_cudnn(2, input, sizes, rest...);
        output = results[0], hy = results[1], cy = results[2];
      });
}

}  // namespace pretend
