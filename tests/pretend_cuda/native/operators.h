// Runs an operator on the device: its tensors are relabelled as the host's, a CPU kernel runs, and the results are
// relabelled as the device's. No memory is copied.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/copy_native.h>
#include <c10/core/DeviceGuard.h>

#include <set>

#include "memory.h"
#include "queue.h"
#include "random.h"

namespace pretend {

using at::Tensor;
const c10::DispatchKeySet CPU(c10::DispatchKey::CPU), CUDA(c10::DispatchKey::CUDA);

inline void lay_out(const Tensor& tensor, c10::Storage storage, const Tensor& like) {
  auto* impl = tensor.unsafeGetTensorImpl();
  if (!tensor.storage().is_alias_of(storage)) impl->set_storage_keep_dtype(std::move(storage));
  if (tensor.sizes() != like.sizes() || tensor.strides() != like.strides() || tensor.storage_offset() != like.storage_offset()) {
    impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  }
}

inline Tensor tensor_on(const c10::Storage& storage, const Tensor& like) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), storage.device().is_cpu() ? CPU : CUDA, like.dtype());
  lay_out(tensor, storage, like);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// The host's twins of the device's tensors during one call. What shares memory on one side shares it on the other.
class Twins {
 public:
  c10::Storage to_host(const c10::Storage& storage) {
    for (auto& [device, host] : storages) {
      if (device.is_alias_of(storage)) return host;
    }
    c10::Storage host({}, storage.nbytes(), borrow(storage), c10::GetCPUAllocator(), /*resizable=*/true);
    return storages.emplace_back(storage, host).second;
  }

  Tensor to_host(const Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_cuda()) return tensor;
    return tensors.emplace_back(tensor, tensor_on(to_host(tensor.storage()), tensor)).second;
  }

  Tensor to_device(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    for (auto& [device, host] : tensors) {
      if (host.is_same(tensor)) return device;
    }
    return tensor_on(to_device(tensor.storage()), tensor);
  }

  // A kernel may resize its arguments, or give them other memory.
  void write_back() {
    for (auto& [device, host] : storages) {
      if (host.data() != device.data()) take_memory(device, host);
    }
    for (auto& [device, host] : tensors) lay_out(device, to_device(host.storage()), host);
  }

 private:
  c10::Storage to_device(const c10::Storage& storage) {
    for (auto& [device, host] : storages) {
      if (host.is_alias_of(storage)) return device;
    }
    c10::Storage device({}, 0, &device_memory, /*resizable=*/true);
    take_memory(device, storage);
    return storages.emplace_back(device, storage).first;
  }

  // The storage's memory as the host's, which keeps the storage alive.
  static c10::DataPtr borrow(const c10::Storage& storage) {
    auto forget = [](void* kept) { delete static_cast<c10::Storage*>(kept); };
    return {storage.mutable_data(), new c10::Storage(storage), forget, c10::kCPU};
  }

  static void take_memory(const c10::Storage& device, const c10::Storage& host) {
    device.set_data_ptr_noswap(device_memory.adopt(borrow(host), host.nbytes()));
    device.set_nbytes(host.nbytes());
  }

  std::vector<std::pair<c10::Storage, c10::Storage>> storages;
  std::vector<std::pair<Tensor, Tensor>> tensors;
};

// Replaces each tensor in an argument or a result.
inline void map_tensors(c10::IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor()) {
    value = function(value.toTensor());
  } else if (value.isList() && !value.isIntList()) {
    c10::impl::GenericList mapped(value.toList().elementType());
    for (c10::IValue item : value.toListRef()) {
      map_tensors(item, function);
      mapped.push_back(std::move(item));
    }
    value = mapped;
  }
}

// The device of a call. Only a scalar, an index or a CTC loss's targets may come from the host.
inline c10::Device device_of(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  std::optional<c10::Device> found;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& name = schema.arguments()[i].name();
    bool may_be_on_host = schema.name().find("ctc_loss") != std::string::npos && name != "log_probs";
    may_be_on_host |= arguments[i].isList() && name == "indices";
    c10::IValue argument = arguments[i];
    if (argument.isDevice() && argument.toDevice().has_index()) found = argument.toDevice();
    map_tensors(argument, [&](const Tensor& tensor) {
      if (!tensor.defined()) return tensor;
      bool is_scalar = tensor.dim() == 0 && !schema.is_mutable({c10::SchemaArgType::input, i});
      if (tensor.is_cpu() && (is_scalar || may_be_on_host)) return tensor;
      TORCH_CHECK(
          tensor.is_cuda() && found.value_or(tensor.device()) == tensor.device(),
          "Expected all tensors to be on the same device, but ", schema.name(), " found ", name, " on ", tensor.device());
      found = tensor.device();
      return tensor;
    });
  }
  return found.value_or(c10::Device(c10::kCUDA, current_device));
}

// Whether CUDA's kernel makes the host wait: for a value, for the size of its result, or to copy an argument over.
inline bool waits(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  static const std::set<std::string> untagged = {"aten::_linalg_eigh", "aten::_linalg_svd"};
  const std::string& name = op.schema().name();
  if (name == "aten::index") return false;  // Torch has already turned masks into indices, and moved those over.
  if (name == "aten::_index_put_impl_") {
    bool puts_host_scalar = arguments[2].toTensor().is_cpu();
    int masks = 0, others = 0, on_host = 0;
    for (const c10::IValue& index : arguments[1].toListRef()) {
      if (!index.isTensor() || !index.toTensor().defined()) continue;
      ++(index.toTensor().scalar_type() == at::kBool ? masks : others);
      on_host += index.toTensor().is_cpu();
    }
    bool is_masked_fill = puts_host_scalar && masks == 1 && !others && !on_host && !arguments[3].toBool();
    return !is_masked_fill && (masks || on_host || puts_host_scalar);
  }
  if (name == "aten::repeat_interleave") return arguments[1].isNone();
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape) || untagged.contains(name);
}

// The kernel from Python if there is one, and else the CPU's.
inline c10::OperatorHandle kernel_of(const c10::OperatorHandle& op) {
  auto name = op.operator_name();
  name.name.replace(0, name.name.find(':'), "pretend_cuda");
  return c10::Dispatcher::singleton().findSchema(name).value_or(op);
}

inline void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  auto arguments = torch::jit::last(*stack, schema.arguments().size());
  size_t first = stack->size() - arguments.size();
  c10::DeviceGuard on_device(device_of(schema, arguments));
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  waits(op, arguments) ? queue.wait(schema.name()) : void(queue.launch());

  Twins twins;
  at::Generator generator = default_generators[current_device];
  for (size_t i = first; i < stack->size(); ++i) {
    c10::IValue& argument = (*stack)[i];
    map_tensors(argument, [&](const Tensor& tensor) { return twins.to_host(tensor); });
    if (argument.isStorage()) argument = twins.to_host(argument.toStorage());
    if (argument.isDevice()) argument = c10::Device(c10::kCPU);
    if (argument.isGenerator()) generator = std::exchange(argument, {}).toGenerator();
  }
  std::optional<BorrowedStream> stream;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) stream.emplace(generator);
  kernel_of(op).redispatchBoxed(CPU, stack);
  twins.write_back();
  for (size_t i = first; i < stack->size(); ++i) {
    map_tensors((*stack)[i], [&](const Tensor& tensor) { return twins.to_device(tensor); });
  }
}

// For the kernels that do not mind which device a tensor is on, such as those of views.
template <c10::DispatchKey key>
void run_as_is(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(key), stack);
}

// A copy to pinned memory holds garbage until the device has come that far.
inline void land_late(const Tensor& pinned) {
  auto* start = static_cast<char*>(pinned.mutable_data_ptr());
  std::string values(start, pinned.nbytes());
  std::memset(start, 0xff, values.size());
  queue.launch([start, values, keep = pinned.storage()] { values.copy(start, values.size()); });
}

// A copy from pinned memory reads it only when the device has come that far.
inline void read_late(const Tensor& pinned) {
  auto* start = static_cast<const char*>(pinned.const_data_ptr());
  queue.launch([start, values = std::string(start, pinned.nbytes()), keep = pinned.storage()] {
    TORCH_CHECK(values == std::string_view(start, values.size()), "Pinned memory changed before the device had read it");
  });
}

// See copy_kernel_cuda in ATen/native/cuda/Copy.cu.
inline Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  if (target.is_meta() || target.numel() == 0) return target;
  bool crosses = target.is_cpu() || source.is_cpu();
  if (crosses && !non_blocking) queue.wait(target.is_cpu() ? "a copy to the host" : "a copy to the device");
  Twins twins;
  Tensor host_target = twins.to_host(target);
  at::native::copy_(host_target, twins.to_host(source));

  const Tensor& host = target.is_cpu() ? target : source;
  // Any other goes through a temporary in pageable memory.
  bool is_direct = crosses && PinnedMemory::holds(host.storage().data()) && host.is_non_overlapping_and_dense();
  if (!crosses || !non_blocking) {
    queue.launch();
  } else if (is_direct) {
    target.is_cpu() ? land_late(target) : read_late(source);
  } else if (target.is_cpu()) {
    queue.wait("a copy to pageable memory");
  }
  return target;
}

}  // namespace pretend
