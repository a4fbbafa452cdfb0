// What tch cannot do: run AOTInductor packages, read a TorchScript model's schema and graph, fill
// in defaults, run in inference mode, hold 16- to 64-bit unsigned tensors, meter allocations, lend
// OpenMP's threads to the kernels, and tell one kind of failure from another.
// shim.rs declares these functions.

#include "shim.h"

#include <ATen/Parallel.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/alloc_cpu.h>
#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/freeze_module.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/unpickler.h>

// Weak, because not every libtorch has OpenMP and MKL.
extern "C" [[gnu::weak]] void omp_set_num_threads(int);
extern "C" [[gnu::weak]] int MKL_Set_Num_Threads_Local(int);

namespace {

namespace jit = torch::jit;
using c10::IValue;

struct Argument {
  size_t parameter;
  const char* key;
  size_t key_length;
  const at::Tensor* tensor;
};

// Asks meter.rs before each allocation. oneDNN frees by the address alone, so the size is kept in
// front of the data.
struct MeteredAllocator final : c10::Allocator {
  static constexpr size_t HEADER = 64;
  static inline bool (*count)(ptrdiff_t);

  c10::DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, nullptr, &release, at::kCPU};
    TORCH_CHECK_WITH(OutOfMemoryError, size <= PTRDIFF_MAX && count(size), "out of memory");
    auto* start = static_cast<char*>(c10::alloc_cpu(HEADER + size));
    *reinterpret_cast<size_t*>(start) = size;
    return {start + HEADER, start + HEADER, &release, at::kCPU};
  }

  static void release(void* data) {
    if (!data) return;
    auto* start = static_cast<char*>(data) - HEADER;
    count(-*reinterpret_cast<ptrdiff_t*>(start));
    c10::free_cpu(start);
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
};

// Calling forward

c10::TypePtr without_optional(const c10::TypePtr& type) {
  auto optional = type->cast<c10::OptionalType>();
  return optional ? optional->getElementType() : type;
}

bool is_tensor(const c10::TypePtr& type) { return type->kind() == c10::TypeKind::TensorType; }

Tag classify(const c10::Argument& parameter) {
  auto type = without_optional(parameter.type());
  auto inner = type->containedTypes();
  if (is_tensor(type)) return Tag::TensorParameter;
  switch (type->kind()) {
    case c10::TypeKind::ListType:
    case c10::TypeKind::TupleType:
      if (std::all_of(inner.begin(), inner.end(), is_tensor)) return Tag::SequenceParameter;
      break;
    case c10::TypeKind::DictType:
      if (inner[0]->kind() == c10::TypeKind::StringType && is_tensor(inner[1])) {
        return Tag::DictParameter;
      }
      break;
    default:
      break;
  }
  return Tag::OtherParameter;
}

IValue assemble(const c10::Argument& parameter, c10::ArrayRef<Argument> given) {
  if (given.empty()) return parameter.default_value().value_or(IValue());
  auto type = without_optional(parameter.type());
  if (is_tensor(type)) return *given[0].tensor;
  if (type->kind() == c10::TypeKind::DictType) {
    c10::Dict<std::string, at::Tensor> dict;
    for (auto& item : given) dict.insert(std::string(item.key, item.key_length), *item.tensor);
    return dict;
  }
  std::vector<at::Tensor> tensors;
  for (auto& item : given) tensors.push_back(*item.tensor);
  auto tuple = type->cast<c10::TupleType>();
  if (!tuple) return tensors;
  TORCH_CHECK(tuple->elements().size() == tensors.size(), parameter.name(), " is a tuple of ",
              tuple->elements().size(), " tensors, but got ", tensors.size());
  return c10::ivalue::Tuple::createNamed({tensors.begin(), tensors.end()}, tuple);
}

void send_tensor(Sink sink, const at::Tensor& tensor) {
  if (!tensor.defined()) return sink.send(Tag::Nothing);
  auto plain = tensor.is_quantized() ? tensor.dequantize() : tensor;
  if (plain.layout() != at::kStrided) plain = plain.to_dense();
  plain = plain.resolve_neg().contiguous();
  // Nothing waits for this copy here: forward.rs does.
  if (plain.is_cuda()) plain = host_tensor(plain.sizes(), plain.scalar_type(), true).copy_(plain, true);
  plain = plain.to(at::kCPU);
  sink.send(Tag::Tensor, static_cast<int64_t>(plain.scalar_type()),
            c10::toString(plain.scalar_type()), &plain);
}

// Sends a tree of values, each container before its items.
void send_value(Sink sink, const IValue& value) {
  if (value.isTensor()) return send_tensor(sink, value.toTensor());
  if (value.isNone()) return sink.send(Tag::Nothing);
  if (value.isScalar()) {
    return send_tensor(sink, at::scalar_tensor(value.toScalar(), value.toScalar().type()));
  }
  if (value.isIntList()) return send_tensor(sink, at::tensor(value.toIntVector(), at::kLong));
  if (value.isDoubleList()) return send_tensor(sink, at::tensor(value.toDoubleVector(), at::kDouble));
  if (value.isTuple() || value.isList()) {
    auto items = value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef();
    sink.send(Tag::List, items.size());
    for (auto& item : items) send_value(sink, item);
    return;
  }
  if (!value.isGenericDict()) {
    throw Unfit(c10::str("the model returned a ", value.tagKind(),
                         ", and only tensors, numbers, and tuples, lists and dicts of them can be sent"));
  }
  auto dict = value.toGenericDict();
  sink.send(Tag::Dict, dict.size());
  for (auto& entry : dict) {
    auto& key = entry.key();
    sink.send(Tag::Key, 0, key.isString() ? key.toStringRef() : c10::str(key));
    send_value(sink, entry.value());
  }
}

// Reading the graph

// One input tensor: a parameter of forward, and its key or index if that is a container.
using Origin = std::optional<std::pair<int64_t, std::string>>;

bool keeps_every_value(jit::Node* node) {
  static const std::set<std::string> kinds = {
      "aten::contiguous", "aten::view",  "aten::reshape", "aten::flatten", "aten::squeeze",
      "aten::unsqueeze",  "aten::clone", "aten::detach",  "aten::t",       "aten::transpose",
      "aten::permute",    "prim::unchecked_cast"};
  if (node->kind() != c10::aten::to) return kinds.contains(node->kind().toQualString());
  auto schema = node->maybeSchema();
  auto index = schema ? schema->argumentIndexWithName("dtype") : std::nullopt;
  auto dtype = index ? jit::toIValue(node->input(*index)) : std::nullopt;
  return dtype && (dtype->isNone() || dtype->toScalarType() == at::kLong);
}

// The input whose values `value` holds unchanged, if there is one.
Origin origin_of(jit::Value* value) {
  auto* node = value->node();
  auto item_of = [&](const std::string& key) -> Origin {
    auto container = origin_of(node->input(0));
    if (!container || !container->second.empty()) return {};
    return {{container->first, key}};
  };
  if (node == value->owningGraph()->param_node()) return {{int64_t(value->offset()) - 1, ""}};
  if (keeps_every_value(node)) return origin_of(node->input(0));
  switch (node->kind()) {
    case c10::prim::If: {
      auto first = origin_of(node->blocks()[0]->outputs()[value->offset()]);
      auto second = origin_of(node->blocks()[1]->outputs()[value->offset()]);
      return first == second ? first : Origin();
    }
    case c10::prim::TupleUnpack:
    case c10::prim::ListUnpack:
      return item_of(std::to_string(value->offset()));
    case c10::prim::TupleIndex:
    case c10::aten::__getitem__: {
      auto key = jit::toIValue(node->input(1));
      if (!key) return {};
      return item_of(key->isString() ? key->toStringRef() : c10::str(*key));
    }
    default:
      return {};
  }
}

// The attribute or constant that `value` reads, if it reads one.
std::optional<IValue> stored_value(const jit::Module& module, jit::Value* value) {
  if (value == value->owningGraph()->inputs()[0]) return IValue(module._ivalue());
  if (value->node()->kind() != c10::prim::GetAttr) return jit::toIValue(value);
  auto owner = stored_value(module, value->node()->input());
  if (!owner || !owner->isObject()) return {};
  return owner->toObjectRef().getAttr(value->node()->s(c10::attr::name));
}

bool has_training_fixed_on(jit::Node* node) {
  auto schema = node->maybeSchema();
  if (!schema) return false;
  for (auto* name : {"train", "training"}) {
    auto index = schema->argumentIndexWithName(name);
    auto flag = index ? jit::toIValue(node->input(*index)) : std::nullopt;
    if (!flag || !flag->isBool() || !flag->toBool()) continue;
    // Batch norm without running statistics looks the same in both modes.
    auto statistics = schema->argumentIndexWithName("running_mean");
    return !statistics || !node->input(*statistics)->mustBeNone();
  }
  return false;
}

int64_t count_weights(const jit::Module& module, jit::Graph& graph) {
  int64_t count = 0;
  for (auto attribute : module.attributes()) {
    if (attribute.isTensor()) count += attribute.toTensor().numel();
    // Packed weights hide their size.
    if (attribute.isCustomClass()) return INT64_MAX;
  }
  // A frozen model holds its weights as constants.
  for (auto* node : graph.nodes()) {
    if (node->kind() != c10::prim::Constant) continue;
    auto constant = jit::toIValue(node->output());
    if (constant && constant->isTensor()) count += constant->toTensor().numel();
    if (constant && constant->isCustomClass()) return INT64_MAX;
  }
  return count;
}

// A trace fixes the GPU on which it was made in its code, where loading does not move it.
void move_from_gpus(jit::Block* block, at::Device device) {
  for (auto* node : block->nodes()) {
    for (auto* inner : node->blocks()) move_from_gpus(inner, device);
    std::optional<at::Device> named;
    if (node->kind() == c10::prim::Constant || node->kind() == c10::aten::device) {
      if (node->output()->type()->kind() != c10::TypeKind::DeviceObjType) continue;
      auto value = jit::toIValue(node->inputs().empty() ? node->output() : node->input(0));
      if (value) named = value->isString() ? at::Device(value->toStringRef()) : value->toDevice();
    }
    if (!named || !named->is_cuda()) continue;
    jit::WithInsertPoint before(node);
    node->output()->replaceAllUsesWith(block->owningGraph()->insertConstant(device));
  }
}

void send_graph_facts(Sink sink, const jit::Module& module) {
  auto graph = module.get_method("forward").graph()->copy();
  jit::Inline(*graph);
  sink.send(Tag::Weights, count_weights(module, *graph));
  // Only the outer block: what is inside a branch may never run.
  for (auto* node : graph->nodes()) {
    if (has_training_fixed_on(node)) {
      sink.send(Tag::TracedInTraining, 0, node->kind().toUnqualString());
    }
    if (node->kind() != c10::aten::embedding && node->kind() != c10::aten::embedding_bag) continue;
    auto table = stored_value(module, node->input(0));
    auto indices = origin_of(node->input(1));
    if (table && table->isTensor() && indices) {
      sink.send(Tag::IndexLimit, table->toTensor().size(0), indices->second, nullptr, indices->first);
    }
  }
}

// torch.jit.trace saves the shapes of its example inputs, without their data.
void send_traced_inputs(Sink sink, const char* path) {
  caffe2::serialize::PyTorchStreamReader archive{std::string(path)};
  if (!archive.hasRecord("traced_inputs.pkl")) return;
  auto [pickle, size] = archive.getRecord("traced_inputs.pkl");
  std::string_view unread(static_cast<const char*>(pickle.get()), size);
  auto read = [&](char* buffer, size_t wanted) {
    auto count = unread.copy(buffer, wanted);
    unread.remove_prefix(count);
    return count;
  };
  auto no_data = [](const std::string&) { return at::DataPtr(); };
  jit::Unpickler unpickler(read, nullptr, nullptr, no_data, at::Device(at::kCPU));
  auto inputs = unpickler.parse_ivalue().toGenericDict().at("forward");
  int64_t parameter = 0;
  auto send = [&](const std::string& key, const IValue& value) {
    auto& tensor = value.toTensor();
    sink.send(Tag::TracedInput, static_cast<int64_t>(tensor.scalar_type()), key, &tensor, parameter);
  };
  for (auto& input : inputs.toListRef()) {
    if (input.isGenericDict()) {
      for (auto& entry : input.toGenericDict()) send(entry.key().toStringRef(), entry.value());
    } else if (input.isTensor()) {
      send("", input);
    } else {
      auto items = input.isList() ? input.toListRef() : input.toTupleRef().elements().asArrayRef();
      for (size_t index = 0; index < items.size(); ++index) send(std::to_string(index), items[index]);
    }
    ++parameter;
  }
}

}  // namespace

extern "C" {

void berth_meter_allocations(bool (*count)(ptrdiff_t)) {
  static MeteredAllocator allocator;
  MeteredAllocator::count = count;
  c10::SetCPUAllocator(&allocator, 1);
}

// `gpu` is -1 for the CPU. Sends forward's parameters and what its graph shows.
jit::Module* berth_script_load(const char* path, int32_t gpu, Sink sink) {
  jit::Module* loaded = nullptr;
  guarded(sink, [&] {
    auto device = gpu < 0 ? at::Device(at::kCPU) : at::Device(at::kCUDA, gpu);
    auto module = jit::load(path, device);
    module.eval();
    for (auto part : module.modules()) {
      for (auto& method : part.get_methods()) move_from_gpus(method.graph()->block(), device);
    }
    auto& parameters = module.get_method("forward").function().getSchema().arguments();
    for (auto& parameter : c10::ArrayRef(parameters).slice(1)) {
      bool optional = parameter.default_value() || parameter.type()->cast<c10::OptionalType>();
      sink.send(classify(parameter), optional, parameter.name());
    }
    send_graph_facts(sink, module);
    loaded = new jit::Module(std::move(module));
  });
  return loaded;
}

void berth_script_traced_inputs(const char* path, Sink sink) {
  guarded(sink, [&] { send_traced_inputs(sink, path); });
}

// A frozen copy, which shares the weights. With `may_round`, its convolutions instead absorb their
// batch norms and use oneDNN's layout.
jit::Module* berth_script_optimise(const jit::Module* module, bool may_round, Sink sink) {
  jit::Module* optimised = nullptr;
  guarded(sink, [&] {
    auto copy = module->clone(true);
    optimised = new jit::Module(may_round ? jit::optimize_for_inference(copy)
                                          : jit::freeze_module(copy));
  });
  return optimised;
}

void berth_script_free(jit::Module* module) { delete module; }

// `arguments` are sorted by parameter, and a sequence's items by index.
void berth_script_forward(jit::Module* module, const Argument* arguments, size_t count, Sink sink) {
  guarded(sink, [&] {
    c10::InferenceMode inference_mode;
    // The optimiser stalls on each new shape, and changes the bits of an answer once it has run.
    jit::GraphOptimizerEnabledGuard optimiser(false);
    auto method = module->get_method("forward");
    auto& parameters = method.function().getSchema().arguments();
    std::vector<IValue> stack;
    size_t next = 0;
    for (size_t parameter = 0; parameter + 1 < parameters.size(); ++parameter) {
      size_t first = next;
      while (next < count && arguments[next].parameter == parameter) ++next;
      stack.push_back(assemble(parameters[parameter + 1], {arguments + first, next - first}));
    }
    send_value(sink, method(std::move(stack)));
  });
}

using Package = torch::inductor::AOTIModelPackageLoader;

// Sends the JSON that describes how its inputs are nested, and then its outputs.
Package* berth_package_load(const char* path, const char* name, int32_t gpu, Sink sink) {
  Package* loaded = nullptr;
  guarded(sink, [&] {
    auto package = std::make_unique<Package>(path, name, false, 1, gpu);
    for (auto& nesting : package->get_call_spec()) sink.send(Tag::Key, 0, nesting);
    loaded = package.release();
  });
  return loaded;
}

void berth_package_free(Package* package) { delete package; }

void berth_package_run(Package* package, const at::Tensor* const* inputs, size_t count, Sink sink) {
  guarded(sink, [&] {
    c10::InferenceMode inference_mode;
    std::vector<at::Tensor> tensors;
    for (auto* input : c10::ArrayRef(inputs, count)) tensors.push_back(*input);
    for (auto& output : package->boxed_run(std::move(tensors))) send_tensor(sink, output);
  });
}

// For this thread only. at::set_num_threads would also rebuild pools and clear oneDNN's cache.
void berth_use_threads(int32_t count) {
  at::internal::lazy_init_num_threads();
  if (omp_set_num_threads) omp_set_num_threads(count);
  if (MKL_Set_Num_Threads_Local) MKL_Set_Num_Threads_Local(count);
}

c10::InferenceMode* berth_inference_mode_enter() { return new c10::InferenceMode(); }

void berth_inference_mode_leave(c10::InferenceMode* guard) { delete guard; }

at::Tensor* berth_tensor_empty(int32_t scalar_type, const int64_t* shape, size_t rank,
                               bool is_for_gpu, Sink sink) {
  at::Tensor* tensor = nullptr;
  guarded(sink, [&] {
    tensor = new at::Tensor(host_tensor({shape, rank}, at::ScalarType(scalar_type), is_for_gpu));
  });
  return tensor;
}

}  // extern "C"
