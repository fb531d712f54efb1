// Devices of type "cuda" or "npu" whose memory is the host's, and whose operators are the CPU's.
// It works in a CPU build of torch and in a CUDA build, where it takes the place of the real runtime and kernels.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

namespace {
using namespace c10;
using at::Tensor;
using torch::jit::Stack;

constexpr DeviceIndex DEVICES = 8;
DeviceType kind = DeviceType::CUDA;
thread_local DeviceIndex current = 0;  // as in the real runtimes, a new thread starts on device 0
std::atomic<bool> recording = false;

DispatchKey key() { return kind == DeviceType::CUDA ? DispatchKey::CUDA : DispatchKey::PrivateUse1; }
Device indexed(DeviceIndex index) {
  TORCH_CHECK(index < DEVICES, "there is no device ", int(index));
  return Device(kind, index < 0 ? current : index);
}

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kind; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return Device(kind, current); }
  void setDevice(Device device) const override { current = indexed(device.index()).index(); }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.index(); }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  // Work is done when its call returns, so streams and events have nothing to order.
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, indexed(device.index())); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

struct Memory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* data = alloc_cpu(bytes);
    return {data, data, &free_cpu, Device(kind, current)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} memory;

// The CPU's kernels accept only a CPU generator, so the device's holds one.
struct Draws final : GeneratorImpl {
  at::Generator host;
  Draws(Device device, at::Generator host) : GeneratorImpl(device, DispatchKeySet(key())), host(std::move(host)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  intrusive_ptr<TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }
  void graphsafe_set_state(const intrusive_ptr<GeneratorImpl>& other) override {
    host = static_cast<Draws*>(other.get())->host;
  }
  intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override { return make_intrusive<Draws>(device_, host); }
  Draws* clone_impl() const override { return new Draws(device_, host.clone()); }
};

at::Generator new_generator(DeviceIndex index) {
  return at::make_generator<Draws>(indexed(index), at::detail::createCPUGenerator());
}
const at::Generator& default_generator() {
  static auto generator = new_generator(0);
  return generator;
}

// Some operators take no generator, so for a random one the CPU's default holds the device's state.
struct DeviceDraws {
  at::Generator host = at::detail::getDefaultCPUGenerator(), device = default_generator();
  Tensor kept = host.get_state();
  DeviceDraws() { host.set_state(device.get_state()); }
  ~DeviceDraws() {
    device.set_state(host.get_state());
    host.set_state(kept);
  }
};

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  DeviceIndex getCurrentDevice() const override { return current; }
  bool isPinnedPtr(const void*) const override { return false; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override { return default_generator(); }
  at::Generator getNewGenerator(DeviceIndex index) const override { return new_generator(index); }
};
struct CudaHooks final : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return true; }
  int getNumGPUs() const override { return DEVICES; }
};
static_assert(sizeof(CudaHooks) == sizeof(at::CUDAHooksInterface));

// The same bytes as `storage`, said to be on `device`. It keeps `storage` alive.
Storage borrow(const Storage& storage, Device device) {
  DataPtr data(storage.mutable_data(), new Storage(storage), [](void* p) { delete static_cast<Storage*>(p); }, device);
  Allocator* allocator = device.is_cpu() ? GetCPUAllocator() : &memory;
  return Storage(Storage::use_byte_size_t(), storage.nbytes(), std::move(data), allocator, /*resizable=*/true);
}

void shape_like(const Tensor& tensor, const Tensor& model) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
}

Tensor over(Storage storage, const Tensor& model) {
  DispatchKeySet keys(storage.device().is_cpu() ? DispatchKey::CPU : key());
  Tensor tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, model.dtype());
  shape_like(tensor, model);
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

Tensor alias(const Tensor& tensor, Device device) {
  return over(borrow(tensor.storage(), device.is_cpu() ? device : indexed(device.index())), tensor);
}

template <class Function>
IValue map_tensors(const IValue& value, const Function& function) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (!value.isList()) return value;
  impl::GenericList mapped(value.toList().elementType());
  for (const IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, function));
  return mapped;
}

bool is_written(const Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

// One call of an operator: its arguments as the host sees them, and its results as the device does.
class Call {
 public:
  explicit Call(const FunctionSchema& schema) : name(schema.name()), copies(name == "aten::copy_") {}

  IValue to_host(const IValue& value, const Argument& formal) {
    if (value.isDevice()) {
      if (value.toDevice().type() == kind) meet(indexed(value.toDevice().index()));
      return Device(DeviceType::CPU);
    }
    if (value.isGenerator()) {
      TORCH_CHECK(value.toGenerator().device().type() == kind, name, " got a generator of the host for the device");
      return value.toGenerator().get<Draws>()->host;
    }
    bool may_be_host = copies || (formal.name() == "indices" && value.isList()) || formal.name() == "scalars";
    return map_tensors(value, [&](const Tensor& tensor) {
      if (tensor.device().type() == kind) return host_of(tensor);
      TORCH_CHECK(may_be_host || (tensor.dim() == 0 && !is_written(formal)),
                  name, " got tensors on two devices: its argument ", formal.name(), " is on the host");
      return tensor;
    });
  }

  IValue to_device(const IValue& value) {
    return map_tensors(value, [&](const Tensor& result) {
      for (auto& [tensor, host] : pairs)
        if (host.is_same(result)) return tensor;
      for (auto& [tensor, host] : pairs)
        if (host.is_alias_of(result)) return over(tensor.storage(), result);
      return copies ? result : alias(result, device.value_or(indexed(-1)));
    });
  }

  // An output may have been given another shape, and new memory for it.
  void keep_resizes() {
    for (auto& [tensor, host] : pairs) {
      if (host.storage().data() != tensor.storage().data()) {
        tensor.storage().set_data_ptr_noswap(std::move(borrow(host.storage(), tensor.device()).mutable_data_ptr()));
        tensor.storage().set_nbytes(host.storage().nbytes());
      }
      if (host.sizes() != tensor.sizes() || host.strides() != tensor.strides()) shape_like(tensor, host);
    }
  }

 private:
  void meet(Device other) {
    TORCH_CHECK(copies || !device || *device == other, name, " got tensors on two devices: ", *device, " and ", other);
    device = other;
  }

  Tensor host_of(const Tensor& tensor) {
    meet(tensor.device());
    Storage storage;  // shared where the device's is, so that torch's checks for overlap still work
    for (auto& [seen, host] : pairs) {
      if (seen.is_same(tensor)) return host;
      if (seen.is_alias_of(tensor)) storage = host.storage();
    }
    return pairs.emplace_back(tensor, over(storage ? storage : borrow(tensor.storage(), kCPU), tensor)).second;
  }

  const std::string& name;
  bool copies;
  std::optional<Device> device;
  std::vector<std::pair<Tensor, Tensor>> pairs;
};

void report(const OperatorHandle& op, ArrayRef<IValue> arguments) {
  static auto record = Dispatcher::singleton().findSchemaOrThrow("simulator::record", "");
  std::vector<Tensor> tensors;
  for (const IValue& value : arguments)
    map_tensors(value, [&](const Tensor& tensor) { return tensors.emplace_back(tensor); });
  bool waits = op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  Stack stack{op.schema().name(), tensors, waits};
  record.callBoxedForDispatchKey(DispatchKey::CPU, stack);
}

void on_host(const OperatorHandle& op, Stack* stack) {
  const auto& formals = op.schema().arguments();
  size_t first = stack->size() - formals.size();
  if (recording) report(op, torch::jit::last(stack, formals.size()));
  Call call(op.schema());
  for (size_t i = 0; i < formals.size(); i++) (*stack)[first + i] = call.to_host((*stack)[first + i], formals[i]);
  {
    std::optional<DeviceDraws> draws;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) draws.emplace();
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }
  call.keep_resizes();
  for (size_t i = first; i < stack->size(); i++) (*stack)[i] = call.to_device((*stack)[i]);
}

// For operators that only rewrite sizes and strides, which the CPU's kernels do for any device.
void as_is(const OperatorHandle& op, Stack* stack) { op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack); }

void decomposed(const OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
}

void install(std::string type) {
  kind = type == "cuda" ? DeviceType::CUDA : DeviceType::PrivateUse1;
  impl::DeviceGuardImplRegistrar(kind, new Guard);
  SetAllocator(kind, &memory, /*priority=*/255);
  if (kind == DeviceType::CUDA)  // torch makes its hooks once, as it is imported, and offers no way to change them
    new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) CudaHooks;
  else
    at::RegisterPrivateUse1HooksInterface(new Hooks<at::PrivateUse1HooksInterface>);
}

void bind(std::string how, std::vector<std::string> names) {
  auto kernels = [](DispatchKey key) { return new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, 0); };
  static torch::Library *backend = kernels(key()), *autograd = kernels(getAutogradKeyFromBackend(toBackendComponent(key())));
  using torch::CppFunction;
  struct Quiet : WarningHandler {  // torch warns that its own kernels are replaced
    void process(const Warning&) override {}
  } quiet;
  WarningUtils::WarningHandlerGuard guard(&quiet);
  for (const std::string& name : names) {
    if (how == "on_host") backend->impl(name.c_str(), CppFunction::makeFromBoxedFunction<&on_host>());
    if (how == "as_is") backend->impl(name.c_str(), CppFunction::makeFromBoxedFunction<&as_is>());
    if (how == "decomposed")
      for (auto* library : {backend, autograd}) library->impl(name.c_str(), CppFunction::makeFromBoxedFunction<&decomposed>());
  }
}
}  // namespace

TORCH_LIBRARY(simulator, library) {
  library.def("install(str type) -> ()", &install);
  library.def("bind(str how, str[] names) -> ()", &bind);
  library.def("alias(Tensor tensor, Device device) -> Tensor", &alias);
  library.def("default_generator() -> Generator?", [] { return default_generator(); });
  library.def("set_recording(bool on) -> ()", [](bool on) { recording = on; });
  library.def("record(str name, Tensor[] tensors, bool may_wait) -> ()");
}
