// How the shim's results and errors go back to shim.rs: as events. No exception leaves.

#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

enum class Tag : int32_t {
  Error, OutOfMemory, Unfit,
  Nothing, Tensor, List, Dict, Key,
  TensorParameter, SequenceParameter, DictParameter, OtherParameter,
  TracedInput, IndexLimit, TracedInTraining, Weights,
};

struct Event {
  Tag tag;
  int64_t number;
  int64_t parameter;
  const char* text;
  size_t text_length;
  const at::Tensor* tensor;
};

struct Sink {
  void* context;
  void (*receive)(void*, const Event*);

  void send(Tag tag, int64_t number = 0, std::string_view text = "",
            const at::Tensor* tensor = nullptr, int64_t parameter = 0) const {
    Event event{tag, number, parameter, text.data(), text.size(), tensor};
    receive(context, &event);
  }
};

// No other input would have been answered either.
struct Unfit : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <typename Body>
void guarded(Sink sink, Body body) noexcept {
  try {
    body();
  } catch (const c10::OutOfMemoryError& error) {
    sink.send(Tag::OutOfMemory, 0, error.what_without_backtrace());
  } catch (const Unfit& error) {
    sink.send(Tag::Unfit, 0, error.what());
  } catch (const std::bad_alloc& error) {
    sink.send(Tag::OutOfMemory, 0, error.what());
  } catch (const c10::Error& error) {
    sink.send(Tag::Error, 0, error.what_without_backtrace());
  } catch (const std::exception& error) {
    sink.send(Tag::Error, 0, error.what());
  } catch (...) {
    sink.send(Tag::Error, 0, "libtorch threw an unknown exception");
  }
}

// A GPU copies pinned memory by itself, at full speed. libtorch keeps what it has once pinned, so a
// very large tensor is not.
inline at::Tensor host_tensor(at::IntArrayRef shape, at::ScalarType type, bool is_for_gpu) {
  bool is_small = c10::multiply_integers(shape) * c10::elementSize(type) <= 256 << 20;
  return at::empty(shape, at::TensorOptions(type).pinned_memory(is_for_gpu && is_small));
}
