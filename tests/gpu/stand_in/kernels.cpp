#include "device/kernels.h"

#include <cfenv>

#include "device/mlp_kernels.h"
#include "tests/gpu/stand_in/machine.h"

namespace stand_in {
namespace {

template <typename Value>
void redirect(Value*& address) {
  if (address == nullptr) return;
  if (reinterpret_cast<std::uintptr_t>(address) % sizeof(Value) != 0)
    misuse("a misaligned address");
  address = machine().resolve(address, 1);
}

template <typename Value, std::size_t kSize>
void redirect(Value (&addresses)[kSize]) {
  for (Value& address : addresses) redirect(address);
}

struct Launch {
  const Function& function;
  const void* arguments;
  std::size_t items;
  Work work{};

  // Runs the kernel's own arithmetic, last item first, and without the thread's flushing to zero.
  template <typename Kernel, typename... Members>
  void match(Members Kernel::*... addresses) {
    if (function.name != Kernel::kName) return;
    if (function.parameter_bytes != sizeof(Kernel)) misuse("PTX for another " + function.name);
    Kernel kernel = *static_cast<const Kernel*>(arguments);
    (redirect(kernel.*addresses), ...);
    work = [kernel, count = items] {
      std::fenv_t before;
      std::fegetenv(&before);
      std::fesetenv(FE_DFL_ENV);
      for (std::size_t item = count; item-- > 0;) kernel(item);
      std::fesetenv(&before);
      return true;
    };
  }
};

}  // namespace

Work kernel_work(const Function& function, const void* kernel, std::size_t items) {
  using namespace stepwell;
  Launch launch{function, kernel, items};
  launch.match(&AddTree::inputs, &AddTree::sum);
  launch.match(&Widen::from, &Widen::to);
  launch.match(&GatherRows::bytes, &GatherRows::floats, &GatherRows::samples, &GatherRows::out);
  launch.match(&AddBias::values, &AddBias::bias);
  launch.match(&CrossEntropy::logits, &CrossEntropy::labels, &CrossEntropy::samples,
               &CrossEntropy::slopes, &CrossEntropy::losses);
  launch.match(&SumColumns::values, &SumColumns::sums);
  launch.match(&ReluBackward::activations, &ReluBackward::slopes);
  launch.match(&SumSquares::values, &SumSquares::sums);
  launch.match(&SgdUpdate::weights, &SgdUpdate::gradient, &SgdUpdate::velocity);
  launch.match(&AdamwUpdate::weights, &AdamwUpdate::gradient, &AdamwUpdate::mean,
               &AdamwUpdate::square);
  if (!launch.work) misuse("a kernel that the stand-in does not list: " + function.name);
  return launch.work;
}

}  // namespace stand_in
