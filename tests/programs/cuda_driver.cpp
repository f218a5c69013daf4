// A stand-in for NVIDIA's driver, with two devices. It runs the kernel's own source on the host, and notes
// each breach of the driver's rules: on bounds, alignment, contexts, the order of streams and graph capture.
//
// It is compiled against NVIDIA's cuda.h, which gives the functions their real names and checks their types.
// It has no function that waits for a device, so the recorder cannot call one.

#include <cuda.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

struct CUctx_st {
  int device;
};
struct CUstream_st {
  CUcontext context;
  bool is_capturing = false, is_destroyed = false, was_asked = false;
  std::deque<std::function<void()>> work;
};
struct CUmod_st {
  CUcontext context;
  std::string ptx;
};
struct CUfunc_st {
  CUcontext context;
  std::string name;
};

namespace {

constexpr int DEVICES = 2, PROCESSORS = 3, MAPPED = -1;

struct Allocation {
  CUdeviceptr end;
  int device;
  // The streams that have used it since the host last saw them finish.
  CUstream reader = nullptr, writer = nullptr;
};

std::recursive_mutex mutex;
CUctx_st contexts[DEVICES] = {{0}, {1}};
CUstream_st default_streams[DEVICES] = {{&contexts[0]}, {&contexts[1]}};
std::set<CUstream> streams = {&default_streams[0], &default_streams[1]};
std::map<CUdeviceptr, Allocation> allocations;
std::map<std::string, long> counts;
std::set<std::string> breaches;
std::string failing;
long bytes_read = 0;
bool is_initialised = false, is_prompt = false, is_hanging = false, miscounts = false;
// What a prompt device has yet to write to the host.
std::vector<std::pair<CUdeviceptr, unsigned long long>> held_back;
bool is_holding_back = false;
CUstream running = nullptr;
thread_local std::vector<CUcontext> context_stack;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUresult breach(const std::string& rule, CUresult status = CUDA_ERROR_INVALID_VALUE) {
  breaches.insert(rule);
  return status;
}

Allocation* allocation_at(CUdeviceptr address) {
  auto found = allocations.upper_bound(address);
  return found != allocations.begin() && address < (--found)->second.end ? &found->second : nullptr;
}

bool may_access(CUdeviceptr address, size_t size, size_t alignment, bool writes) {
  if (address % alignment) return breach("a misaligned access"), false;
  Allocation* own = allocation_at(address);
  // A prompt device takes any other memory for a tensor of its own.
  if (!own && is_prompt) return bytes_read += writes ? 0 : size, true;
  if (!own || address + size > own->end) return breach("an access out of bounds"), false;
  if (own->device == MAPPED) return true;
  if (own->device != running->context->device) breach("an access to another device's memory");
  const bool races = (own->writer && own->writer != running) || (writes && own->reader && own->reader != running);
  if (races) breach("two streams use the same memory in no order");
  (writes ? own->writer : own->reader) = running;
  return true;
}

}  // namespace

// What kernel.cu leaves to the host. Threads run one after another, in an order that changes all the time.

#define INLINE inline
#define OUT_OF_LINE static
#define ENTRY(blocks_per_processor) static void
#define __shared__ static

static struct {
  unsigned x;
} blockIdx;

template <class T> static T load(CUdeviceptr address) {
  T value{};
  if (may_access(address, sizeof(T), alignof(T), false)) memcpy(&value, reinterpret_cast<void*>(address), sizeof(T));
  return value;
}

template <class T> static void store(CUdeviceptr address, T value) {
  if (!may_access(address, sizeof(T), alignof(T), true)) return;
  if (is_holding_back) memcpy(&held_back.emplace_back(address, 0).second, &value, std::min(sizeof(T), size_t{8}));
  else memcpy(reinterpret_cast<void*>(address), &value, sizeof(T));
}

template <class T> static void add_to(CUdeviceptr address, T value) { store<T>(address, load<T>(address) + value); }
static unsigned char load_flag(CUdeviceptr address) { return load<unsigned char>(address); }

template <class Work> static void each_thread(Work work) {
  static unsigned order = 0;
  order += 77;
  for (unsigned thread = 0; thread < 256; ++thread) work(thread ^ order % 256);
}

template <class To, class From> static To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

static float __uint_as_float(unsigned bits) { return same_bits<float>(bits) * (miscounts ? 1.01f : 1); }
static double __longlong_as_double(long long bits) { return same_bits<double>(bits); }

static float half_as_float(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                                         : ldexpf(fraction + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
  return bits >> 15 ? -magnitude : magnitude;
}

#include "kernel.cu"

namespace {

// Copies the parameter at once, as the driver does.
template <class Parameter> std::function<void()> bound(void (*entry)(Parameter), void* parameter) {
  return [entry, copy = *static_cast<Parameter*>(parameter)] { entry(copy); };
}

std::function<void()> entry_named(const std::string& name, void* parameter) {
  if (name == "read_tensors") return bound(read_tensors, parameter);
  if (name == "read_updates") return bound(read_updates, parameter);
  if (name == "read_samples") return bound(read_samples, parameter);
  if (name == "read_units") return bound(read_units, parameter);
  if (name == "read_classes") return bound(read_classes, parameter);
  return bound(gather, parameter);
}

void release_held_back() {
  for (auto [address, word] : held_back) memcpy(reinterpret_cast<void*>(address), &word, sizeof(word));
  held_back.clear();
}

void run(CUstream stream) {
  for (running = stream; !stream->work.empty(); stream->work.pop_front()) stream->work.front()();
}

void forget_use_by(CUstream stream) {
  for (auto& [start, own] : allocations) {
    if (own.reader == stream) own.reader = nullptr;
    if (own.writer == stream) own.writer = nullptr;
  }
}

CUcontext current_context() { return context_stack.empty() ? nullptr : context_stack.back(); }

CUresult begin_call(const std::string& name, bool needs_context, bool is_unsafe_beside_capture) {
  ++counts[name];
  if (failing == name) return CUDA_ERROR_OUT_OF_MEMORY;
  if (failing == "everything") return CUDA_ERROR_LAUNCH_FAILED;
  if (!is_initialised && name != "cuInit") return breach(name + " before cuInit", CUDA_ERROR_NOT_INITIALIZED);
  if (needs_context && !current_context()) return breach(name + " without a context", CUDA_ERROR_INVALID_CONTEXT);
  for (CUstream stream : streams) {
    if (stream->is_capturing && is_unsafe_beside_capture && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) {
      return breach(name + " during a capture", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
  }
  return CUDA_SUCCESS;
}

CUresult resolve(CUstream& stream) {
  if (!stream) stream = &default_streams[current_context()->device];
  return streams.count(stream) && !stream->is_destroyed ? CUDA_SUCCESS : breach("a stream that does not exist");
}

CUresult enqueue(CUstream stream, std::function<void()> work) {
  if (CUresult status = resolve(stream)) return status;
  if (stream->context != current_context()) return breach("a stream of another context", CUDA_ERROR_INVALID_HANDLE);
  if (stream->is_capturing) return breach("work was captured into a graph", CUDA_SUCCESS);
  stream->work.push_back(work);
  if (is_prompt && !is_hanging) run(stream);
  return CUDA_SUCCESS;
}

CUdeviceptr allocate(size_t size, int device) {
  void* memory = memset(aligned_alloc(256, (size + 255) / 256 * 256), 0xA5, size);
  const auto start = reinterpret_cast<CUdeviceptr>(memory);
  allocations[start] = {start + size, device};
  return start;
}

}  // namespace

#define BEGIN(needs_context, is_unsafe_beside_capture) \
  std::lock_guard lock(mutex);                         \
  if (CUresult status = begin_call(__func__, needs_context, is_unsafe_beside_capture)) return status
#define OUTSIDE_CONTEXT BEGIN(false, false)
#define IN_CONTEXT BEGIN(true, false)
#define UNSAFE_BESIDE_CAPTURE BEGIN(true, true)
#define REQUIRE(condition) \
  if (!(condition)) return breach(std::string(__func__) + " needs " #condition)

extern "C" {

CUresult cuInit(unsigned flags) {
  OUTSIDE_CONTEXT;
  REQUIRE(flags == 0);
  is_initialised = true;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_OUT_OF_MEMORY   ? "CUDA_ERROR_OUT_OF_MEMORY"
          : error == CUDA_ERROR_LAUNCH_FAILED ? "CUDA_ERROR_LAUNCH_FAILED"
                                              : nullptr;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  OUTSIDE_CONTEXT;
  REQUIRE(ordinal >= 0 && ordinal < DEVICES);
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  OUTSIDE_CONTEXT;
  REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  *value = PROCESSORS;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  OUTSIDE_CONTEXT;
  *context = &contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  OUTSIDE_CONTEXT;
  *context = current_context();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  IN_CONTEXT;
  *device = current_context()->device;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  OUTSIDE_CONTEXT;
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  IN_CONTEXT;
  *context = current_context();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  OUTSIDE_CONTEXT;
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  UNSAFE_BESIDE_CAPTURE;
  *module = new CUmod_st{current_context(), static_cast<const char*>(image)};
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  UNSAFE_BESIDE_CAPTURE;
  REQUIRE(module->ptx.find(".entry " + std::string(name) + "(") != std::string::npos);
  *function = new CUfunc_st{module->context, name};
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  UNSAFE_BESIDE_CAPTURE;
  REQUIRE(attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
  const Allocation* own = allocation_at(address);
  *static_cast<int*>(value) = own ? own->device : current_context()->device;
  return own || is_prompt ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  UNSAFE_BESIDE_CAPTURE;
  *address = allocate(size, current_context()->device);
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** memory, size_t size, unsigned flags) {
  UNSAFE_BESIDE_CAPTURE;
  REQUIRE(flags == CU_MEMHOSTALLOC_DEVICEMAP);
  *memory = reinterpret_cast<void*>(allocate(size, MAPPED));
  return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* memory, unsigned flags) {
  UNSAFE_BESIDE_CAPTURE;
  *address = reinterpret_cast<CUdeviceptr>(memory);
  REQUIRE(flags == 0 && allocation_at(*address));
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  IN_CONTEXT;
  const Allocation* page_locked = allocation_at(reinterpret_cast<CUdeviceptr>(from));
  REQUIRE(page_locked && reinterpret_cast<CUdeviceptr>(from) + size <= page_locked->end);
  return enqueue(stream, [=] {
    if (may_access(to, size, 1, true)) memcpy(reinterpret_cast<void*>(to), from, size);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
  IN_CONTEXT;
  return enqueue(stream, [=] {
    if (may_access(to, size, 1, true)) memset(reinterpret_cast<void*>(to), value, size);
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  UNSAFE_BESIDE_CAPTURE;
  REQUIRE(flags == CU_STREAM_NON_BLOCKING);
  streams.insert(*stream = new CUstream_st{current_context()});
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  UNSAFE_BESIDE_CAPTURE;
  if (CUresult status = resolve(stream)) return status;
  stream->is_destroyed = true;
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  IN_CONTEXT;
  if (CUresult status = resolve(stream)) return status;
  *context = stream->context;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* capture) {
  IN_CONTEXT;
  if (CUresult status = resolve(stream)) return status;
  *capture = stream->is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

// A stream is done at its second query.
CUresult cuStreamQuery(CUstream stream) {
  UNSAFE_BESIDE_CAPTURE;
  if (CUresult status = resolve(stream)) return status;
  REQUIRE(!stream->is_capturing);
  if (is_hanging || (stream->was_asked = !stream->was_asked)) return CUDA_ERROR_NOT_READY;
  run(stream);
  release_held_back();
  forget_use_by(stream);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void** parameters,
                        void** extra) {
  IN_CONTEXT;
  REQUIRE(function->context == current_context());
  REQUIRE(blocks > 0 && blocks < 1u << 31 && threads == THREADS && grid_y * grid_z * block_y * block_z == 1);
  REQUIRE(shared == 0 && !extra);
  ++counts[function->name];
  return enqueue(stream, [=, block = entry_named(function->name, parameters[0])] {
    is_holding_back = is_prompt && function->name == "gather";
    if (is_holding_back) release_held_back();
    for (blockIdx.x = blocks; blockIdx.x-- > 0;) block();
    is_holding_back = false;
  });
}

// For the tests

// Work is done as it is launched, as torch ops on the CPU are. Its results reach the host one `gather` later.
// Otherwise, nothing is done until its stream is queried or `stand_in_finish` is called.
void stand_in_be_prompt() { is_prompt = true; }
void stand_in_hang() { is_hanging = true; }
void stand_in_miscount() { miscounts = true; }
void stand_in_fail(const char* function) { failing = function; }
void stand_in_place(CUdeviceptr start, size_t size, int device) { allocations[start] = {start + size, device}; }
void stand_in_capture(CUstream stream, bool is_capturing) { stream->is_capturing = is_capturing; }
void stand_in_destroy(CUstream stream) { stream->is_destroyed = true; }
void stand_in_set_context(int device, bool is_primary) { context_stack = {is_primary ? &contexts[device] : new CUctx_st{device}}; }
int stand_in_context_depth() { return context_stack.size(); }
long stand_in_count(const char* name) { return counts[name]; }
long stand_in_bytes_read() { return bytes_read; }

CUstream stand_in_stream(int device) { return *streams.insert(new CUstream_st{&contexts[device]}).first; }

// Stands for an op of the program's.
void stand_in_copy(CUstream stream, CUdeviceptr to, const void* from, size_t size) {
  stream->work.push_back([=] {
    if (may_access(to, size, 1, true)) memcpy(reinterpret_cast<void*>(to), from, size);
  });
}

void stand_in_finish() {
  std::lock_guard lock(mutex);
  for (CUstream stream : streams) run(stream);
  release_held_back();
  for (CUstream stream : streams) forget_use_by(stream);
}

// Those since the last call, a line each.
const char* stand_in_breaches() {
  static std::string lines;
  lines.clear();
  for (const std::string& rule : breaches) lines += rule + "\n";
  breaches.clear();
  return lines.c_str();
}
}
