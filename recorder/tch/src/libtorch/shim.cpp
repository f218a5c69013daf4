// What tch lacks of libtorch. tch pins libtorch's version, and its tensors are pointers to `at::Tensor`.

#include <ATen/core/TensorBase.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/api/include/torch/cuda.h>

#include <memory>

using at::TensorBase;

extern "C" {

bool traintape_is_grad_enabled() { return c10::GradMode::is_enabled(); }

const void* traintape_identity(const TensorBase* tensor) { return tensor->unsafeGetTensorImpl(); }

// The numbers are those of `Form`. tch panics when it asks a tensor for strides, sizes or an address that it lacks.
uint8_t traintape_form(const TensorBase* tensor) {
  if (!tensor->defined() || tensor->is_nested() || tensor->is_meta()) return 4;
  if (tensor->layout() == c10::kStrided) {
    const bool has_values = tensor->has_storage() && (tensor->numel() == 0 || tensor->storage().data() != nullptr);
    return has_values ? 0 : 4;
  }
  return tensor->is_mkldnn() ? 1 : tensor->is_sparse() ? 2 : 3;
}

// A weak reference to a tensor, or to a strided tensor's storage. It keeps the address in use, and nothing else.
c10::intrusive_ptr_target* traintape_weak(const TensorBase* tensor, bool to_storage) {
  c10::intrusive_ptr_target* target = tensor->unsafeGetTensorImpl();
  return c10::raw::intrusive_ptr::make_weak(to_storage ? tensor->storage().unsafeGetStorageImpl() : target);
}

void traintape_release_weak(c10::intrusive_ptr_target* weak) { c10::raw::weak_intrusive_ptr::decref(weak); }

// Of a strided tensor: its storage's address and bytes, and its offset in elements.
void traintape_storage(const TensorBase* tensor, uint64_t* found) {
  found[0] = reinterpret_cast<uintptr_t>(tensor->storage().data());
  found[1] = tensor->storage().nbytes();
  found[2] = tensor->storage_offset();
}

// The `cudaStream_t` that a device's next op would run on. False if there is no such device.
bool traintape_cuda_stream(int64_t index, void** handle) {
  try {
    *handle = c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(c10::Device(c10::kCUDA, index)).native_handle();
    return true;
  } catch (...) {
    return false;
  }
}

// False if the device has failed.
bool traintape_synchronize(int64_t cuda_index) {
  try {
    torch::cuda::synchronize(cuda_index);
    return true;
  } catch (...) {
    return false;
  }
}

// What is free on a CUDA device, or else on MPS, with what libtorch has cached. -1 if that cannot be told.
int64_t traintape_free_bytes(bool is_cuda, int64_t index) {
  try {
    auto* allocator = c10::getDeviceAllocator(is_cuda ? c10::kCUDA : c10::kMPS);
    const auto stats = allocator->getDeviceStats(index);
    return allocator->getMemoryInfo(index).first + stats.reserved_bytes[0].current - stats.allocated_bytes[0].current;
  } catch (...) {
    return -1;
  }
}

int64_t traintape_version(const TensorBase* tensor) {
  const auto& counter = tensor->unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? static_cast<int64_t>(counter.current_version()) : -1;
}

// Takes over `listener`, and releases it with the graph. False if libtorch refuses.
bool traintape_on_gradient(const TensorBase* tensor, void* listener, void (*call)(void*, const TensorBase*),
                           void (*release)(void*)) {
  try {
    std::shared_ptr<void> shared(listener, release);
    const auto counter = tensor->unsafeGetTensorImpl()->version_counter();
    const auto version = counter.current_version();
    const auto hook = [&](const TensorBase& at, auto is_due) {
      at.register_hook([=](const TensorBase& gradient) {
        if (gradient.defined() && is_due(counter.current_version() != version)) call(shared.get(), &gradient);
      });
    };
    if (!tensor->is_view() || tensor->_base().is_leaf() || tensor->_base().numel() != tensor->numel()) {
      hook(*tensor, [](bool) { return true; });
      return true;
    }
    // Changing a view in place reroutes its gradient past its node, to the base's.
    hook(*tensor, [](bool has_changed) { return !has_changed; });
    hook(tensor->_base(), [](bool has_changed) { return has_changed; });
    return true;
  } catch (...) {
    return false;
  }
}
}
