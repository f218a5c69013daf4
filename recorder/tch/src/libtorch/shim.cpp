// What tch lacks of libtorch. tch pins libtorch's version, and its tensors are pointers to `at::Tensor`.

#include <ATen/core/TensorBase.h>
#include <c10/core/GradMode.h>

#include <memory>

using at::TensorBase;

extern "C" {

bool traintape_is_grad_enabled() { return c10::GradMode::is_enabled(); }

const void* traintape_identity(const TensorBase* tensor) { return tensor->unsafeGetTensorImpl(); }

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
  } catch (const std::exception&) {
    return false;
  }
}
}
