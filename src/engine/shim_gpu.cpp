// What tch cannot do on a GPU. None of it needs CUDA's headers. shim_gpu.rs declares these functions.

#include "shim.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

struct Sequences {
  const at::Tensor* starts;
  int64_t longest;
};

extern "C" {

// cuDNN's attention compiles a kernel for each new length, and every step has one.
void berth_prepare_attention() { at::globalContext().setSDPUseCuDNN(false); }

void berth_empty_gpu_cache() {
  // It throws when the device is lost, which the next call reports.
  try {
    at::accelerator::emptyCache();
  } catch (...) {
  }
}

void berth_pin(const at::Tensor* plain, Sink sink) {
  guarded(sink, [&] {
    auto pinned = host_tensor(plain->sizes(), plain->scalar_type(), true).copy_(*plain);
    sink.send(Tag::Tensor, 0, "", &pinned);
  });
}

void berth_upload(const at::Tensor* source, int32_t gpu, Sink sink) {
  guarded(sink, [&] {
    auto copy = source->to(at::Device(at::kCUDA, gpu), source->scalar_type(), true);
    sink.send(Tag::Tensor, 0, "", &copy);
  });
}

void berth_copy(const at::Tensor* source, const at::Tensor* target, Sink sink) {
  guarded(sink, [&] { target->copy_(*source, true); });
}

void berth_upload_beside(const at::Tensor* source, int32_t gpu, Sink sink) {
  guarded(sink, [&] {
    c10::impl::VirtualGuardImpl cuda(at::kCUDA);
    at::Device device(at::kCUDA, gpu);
    // libtorch keeps freed memory by stream, so a thread stays with one. A lane has one device.
    thread_local c10::Stream stream = cuda.getStreamFromGlobalPool(device);
    c10::StreamGuard guard(stream);
    auto copy = source->to(device);
    // Or the next upload could have its memory while the model still reads it.
    cuda.recordDataPtrOnStream(copy.storage().data_ptr(), cuda.getDefaultStream(device));
    sink.send(Tag::Tensor, 0, "", &copy);
  });
}

// A side of the window is -1 if it has no end.
void berth_flash_attention(const at::Tensor* const* inputs, Sequences queries, Sequences keys,
                           int64_t before, int64_t after, double scale, Sink sink) {
  guarded(sink, [&] {
    auto output = std::get<0>(at::_flash_attention_forward(
        *inputs[0], *inputs[1], *inputs[2], *queries.starts, *keys.starts, queries.longest,
        keys.longest, 0.0, after == 0, false, scale, before, after));
    sink.send(Tag::Tensor, 0, "", &output);
  });
}

}  // extern "C"
