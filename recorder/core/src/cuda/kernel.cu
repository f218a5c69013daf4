// The recorder's CUDA kernel. After a change, `make ptx` compiles it to kernel.ptx, which is what ships.
//
// Each `read_*` entry leaves partial results in device memory, and `gather` later merges them and writes
// them to the host. No sum of floats depends on the order in which blocks run, so results can be repeated.
// The structs that the host fills are declared again in plan.rs.
//
// The tests compile this file for the host too, and supply the part between `#ifdef` and `#endif`. For that,
// all global memory is reached through `load`, `store` and `add_to`, and all threads run in `each_thread`.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 THREADS = 256;

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#define OUT_OF_LINE __device__ __noinline__
#define ENTRY(blocks_per_processor) extern "C" __global__ void __launch_bounds__(THREADS, blocks_per_processor)

template <class T> INLINE T* pointer(u64 address) { return static_cast<T*>(__cvta_global_to_generic(address)); }
template <class T> INLINE T load(u64 address) { return *pointer<T>(address); }
template <class T> INLINE void store(u64 address, T value) { *pointer<T>(address) = value; }
template <class T> INLINE void add_to(u64 address, T value) { atomicAdd(pointer<T>(address), value); }
// Sees what other blocks have stored meanwhile.
INLINE u8 load_flag(u64 address) { return *pointer<volatile u8>(address); }

template <class Work> INLINE void each_thread(Work work) {
  work(threadIdx.x);
  __syncthreads();
}

INLINE float half_as_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
#endif

// Tensors

enum DType : u32 {
  FLOAT32, BFLOAT16, FLOAT16, FLOAT64, FLOAT8_E4M3FN, FLOAT8_E5M2,
  INT8, INT16, INT32, INT64, BOOL, UINT8, UINT16, UINT32, UINT64,
};

constexpr u32 MOST_AXES = 6;

// The innermost axis comes first, and strides are in bytes.
struct View {
  u64 address, strides[MOST_AXES];
  u32 sizes[MOST_AXES], rank, elements, dtype, element_size;
};

OUT_OF_LINE u64 strided_address(const View& view, u32 index) {
  u64 address = view.address;
  u32 axis = 0;
#pragma unroll 1
  for (; axis + 1 < view.rank; ++axis) {
    address += index % view.sizes[axis] * view.strides[axis];
    index /= view.sizes[axis];
  }
  return address + index * view.strides[axis];
}

INLINE u64 address_of(const View& view, u32 index) {
  return view.rank == 1 ? view.address + index * view.strides[0] : strided_address(view, index);
}

INLINE u64 load_bits(u64 address, u32 size) {
  return size == 1 ? load<u8>(address) : size == 2 ? load<u16>(address) : size == 4 ? load<u32>(address) : load<u64>(address);
}

INLINE u64 bits_of(const View& view, u32 index) { return load_bits(address_of(view, index), view.element_size); }

INLINE void store_bits(u64 address, u32 size, u64 bits) {
  if (size == 1) store<u8>(address, bits);
  else if (size == 2) store<u16>(address, bits);
  else if (size == 4) store<u32>(address, bits);
  else store<u64>(address, bits);
}

OUT_OF_LINE double value_of(u64 bits, u32 dtype) {
  switch (dtype) {
    case FLOAT32: return __uint_as_float(bits);
    case BFLOAT16: return __uint_as_float(bits << 16);
    case FLOAT16: return half_as_float(bits);
    case FLOAT64: return __longlong_as_double(bits);
    // It has no infinity, and its exponent's bias is 8 less than that of a float16.
    case FLOAT8_E4M3FN: return half_as_float((bits & 0x7F) == 0x7F ? 0x7E00 : (bits & 0x80) << 8 | (bits & 0x7F) << 7) * 256;
    case FLOAT8_E5M2: return half_as_float(bits << 8);
    case INT8: return static_cast<signed char>(bits);
    case INT16: return static_cast<short>(bits);
    case INT32: return static_cast<int>(bits);
    case INT64: return static_cast<long long>(bits);
    default: return bits;
  }
}

// Leaves the total of all threads' items in the first.
template <class T, class Merge> INLINE void reduce(T* items, Merge merge) {
#pragma unroll 1
  for (u32 half = THREADS / 2; half > 0; half /= 2) {
    each_thread([&](u32 thread) {
      if (thread < half) merge(items[thread], items[thread + half]);
    });
  }
}

// Statistics, an element at a time

constexpr double LARGEST = 0x1.fffffffffffffp1023;

// `sum` and `squares` are of the finite elements less `origin`, so that a large mean does not cancel the spread.
// They and `magnitudes` count in units of 2^(600 * level), so that the squares of any float64 stay in range.
struct Sums {
  double origin, sum, squares, magnitudes, low, high;
  u32 zeros, nans, positive_infs, negative_infs;
  long long level;
};

INLINE int level_of(double value) { return fabs(value) > 0x1p400 ? 1 : fabs(value) < 0x1p-400 ? -1 : 0; }

INLINE Sums no_sums(double origin, u32 dtype) {
  return {origin, 0, 0, 0, LARGEST, -LARGEST, 0, 0, 0, 0, dtype == FLOAT64 ? level_of(origin) : 0};
}

INLINE void raise_level(Sums& sums, long long level) {
#pragma unroll 1
  for (; sums.level < level; ++sums.level) {
    sums.sum *= 0x1p-600;
    sums.magnitudes *= 0x1p-600;
    sums.squares = sums.squares * 0x1p-600 * 0x1p-600;
  }
}

INLINE void merge_sums(Sums& sums, Sums other) {
  raise_level(sums, other.level);
  raise_level(other, sums.level);
  sums.sum += other.sum;
  sums.squares += other.squares;
  sums.magnitudes += other.magnitudes;
  sums.low = fmin(sums.low, other.low);
  sums.high = fmax(sums.high, other.high);
  sums.zeros += other.zeros;
  sums.nans += other.nans;
  sums.positive_infs += other.positive_infs;
  sums.negative_infs += other.negative_infs;
}

INLINE void reduce_sums(Sums* sums) {
  reduce(sums, [](Sums& total, const Sums& other) { merge_sums(total, other); });
}

INLINE void add_value(Sums& sums, double value) {
  if (!(fabs(value) <= LARGEST)) {
    ++(value > 0 ? sums.positive_infs : value < 0 ? sums.negative_infs : sums.nans);
    return;
  }
  raise_level(sums, level_of(value));
  const double scale = sums.level == 0 ? 1 : sums.level > 0 ? 0x1p-600 : 0x1p600;
  const double scaled = value * scale, offset = scaled - sums.origin * scale;
  sums.sum += offset;
  sums.squares += offset * offset;
  sums.magnitudes += fabs(scaled);
  sums.low = fmin(sums.low, value);
  sums.high = fmax(sums.high, value);
  sums.zeros += value == 0;
}

// One tensor's share of a launch. After `head` elements come VECTORS stretches of `runs` vectors each, and then
// the remaining elements. A run is one vector from each stretch. The results are a `Sums` for each block,
// followed by as many for the update.
struct Task {
  View view;
  u64 snapshot, results;
  u32 head, runs, first_block, blocks;
};

// A weight and its snapshot are dense, and laid out alike.
INLINE u64 snapshot_address(const Task& task, u64 address) { return address - task.view.address + task.snapshot; }

OUT_OF_LINE void add_element(const Task& task, u32 index, bool of_update, Sums& sums) {
  const View& view = task.view;
  const u64 address = address_of(view, index);
  double value = value_of(load_bits(address, view.element_size), view.dtype);
  if (of_update) {
    value -= value_of(load_bits(snapshot_address(task, address), view.element_size), view.dtype);
    if (view.dtype <= FLOAT16) value = static_cast<float>(value);
  }
  add_value(sums, value);
}

// Statistics, a run at a time

constexpr u32 VECTORS = 4;

struct alignas(16) Vector {
  u32 words[4];
};

template <u32 DTYPE> constexpr u32 PER_VECTOR = DTYPE == FLOAT32 ? 4 : 8;

template <u32 DTYPE> INLINE float element_of(const Vector* run, u32 at) {
  if (DTYPE == FLOAT32) return __uint_as_float(run[at / 4].words[at % 4]);
  const u32 pair = run[at / 8].words[at / 2 % 4];
  if (DTYPE == BFLOAT16) return __uint_as_float(at % 2 ? pair & 0xFFFF0000 : pair << 16);
  return half_as_float(at % 2 ? pair >> 16 : pair);
}

// What a thread keeps in registers. It sums each run in float32, and the runs in float64.
struct RunSums {
  double origin, sum = 0, squares = 0, magnitudes = 0;
  float low = __uint_as_float(0x7F800000), high = __uint_as_float(0xFF800000);
  u32 zeros = 0;

  // False, with nothing added, if an element is not finite or the squares leave the range of float32.
  template <u32 COUNT, class Element> INLINE bool add(Element element) {
    // The median of two elements and zero: near a large mean, and never an outlier.
    const float first = element(0), last = element(COUNT - 1);
    const float centre = fmaxf(fminf(first, last), fminf(fmaxf(first, last), 0));
    float run_sum = 0, run_squares = 0, run_magnitudes = 0, run_zeros = 0, run_low = first, run_high = first;
#pragma unroll
    for (u32 at = 0; at < COUNT; ++at) {
      const float value = element(at), offset = value - centre;
      run_sum += offset;
      run_squares += offset * offset;
      run_magnitudes += fabsf(value);
      run_zeros += value == 0 ? 1.0f : 0.0f;
      run_low = fminf(run_low, value);
      run_high = fmaxf(run_high, value);
    }
    if (!(run_squares + run_magnitudes < 0x1p120f) || (run_squares < 0x1p-100f && run_low != run_high)) return false;
    const double shift = centre - origin, shifted = run_sum + COUNT * shift;
    sum += shifted;
    squares += run_squares + shift * (run_sum + shifted);
    magnitudes += run_magnitudes;
    zeros += static_cast<u32>(run_zeros);
    low = fminf(low, run_low);
    high = fmaxf(high, run_high);
    return true;
  }

  INLINE void move_to(Sums& sums) const { merge_sums(sums, {origin, sum, squares, magnitudes, low, high, zeros, 0, 0, 0, 0}); }
};

OUT_OF_LINE void add_run_by_elements(const Task& task, u32 run, bool of_update, Sums& sums) {
  const u32 per_vector = sizeof(Vector) / task.view.element_size;
#pragma unroll 1
  for (u32 at = 0; at < VECTORS * per_vector; ++at) {
    add_element(task, task.head + (run + at / per_vector * task.runs) * per_vector + at % per_vector, of_update, sums);
  }
}

template <u32 DTYPE, bool UPDATES> INLINE void add_runs(const Task& task, u32 first, u32 step, Sums& sums, Sums& changes) {
  constexpr u32 COUNT = VECTORS * PER_VECTOR<DTYPE>;
  const u32 runs = task.runs;
  const bool is_dense = UPDATES || task.view.rank == 1;
  const u64 start = task.view.address + task.head * task.view.element_size;
  RunSums own{sums.origin}, own_changes{changes.origin};
#pragma unroll 1
  for (u32 run = first; run < runs; run += step) {
    u64 addresses[VECTORS];
    if (is_dense) {
#pragma unroll
      for (u32 at = 0; at < VECTORS; ++at) addresses[at] = start + u64(run + at * runs) * sizeof(Vector);
    } else {
#pragma unroll
      for (u32 at = 0; at < VECTORS; ++at) addresses[at] = strided_address(task.view, (run + at * runs) * PER_VECTOR<DTYPE>);
    }
    Vector now[VECTORS], before[VECTORS];
#pragma unroll
    for (u32 at = 0; at < VECTORS; ++at) {
      now[at] = load<Vector>(addresses[at]);
      if (UPDATES) before[at] = load<Vector>(snapshot_address(task, addresses[at]));
    }
    if (UPDATES) {
      const auto change = [&](u32 at) { return element_of<DTYPE>(now, at) - element_of<DTYPE>(before, at); };
      if (!own_changes.add<COUNT>(change)) add_run_by_elements(task, run, true, changes);
#pragma unroll
      for (u32 at = 0; at < VECTORS; ++at) store(snapshot_address(task, addresses[at]), now[at]);
    }
    if (!own.add<COUNT>([&](u32 at) { return element_of<DTYPE>(now, at); })) add_run_by_elements(task, run, false, sums);
  }
  own.move_to(sums);
  if (UPDATES) own_changes.move_to(changes);
}

// One task comes as `only`. More lie in `table`, in the order of their blocks.
struct Tasks {
  Task only;
  u64 table, count;
};

INLINE Task own_task(const Tasks& tasks) {
  if (tasks.count == 1) return tasks.only;
  u32 row = 0;
  for (u32 beyond = tasks.count; beyond - row > 1;) {
    const u32 middle = (row + beyond) / 2;
    if (load<Task>(tasks.table + middle * sizeof(Task)).first_block <= blockIdx.x) row = middle;
    else beyond = middle;
  }
  return load<Task>(tasks.table + row * sizeof(Task));
}

template <bool UPDATES> INLINE void read(const Tasks& tasks, Task& task, Sums* sums, Sums* changes) {
  each_thread([&](u32 thread) {
    if (thread == 0) task = own_task(tasks);
  });
  const View& view = task.view;
  const u32 block = blockIdx.x - task.first_block;
  each_thread([&](u32 thread) {
    const double origin = value_of(bits_of(view, 0), view.dtype);
    Sums &own = sums[thread], &own_changes = changes[thread];
    own = no_sums(fabs(origin) <= LARGEST ? origin : 0, view.dtype);
    // Another block may have overwritten the snapshot's first element already.
    if (UPDATES) own_changes = no_sums(0, view.dtype);
    const u32 first = block * THREADS + thread, step = task.blocks * THREADS;
    if (view.dtype == BFLOAT16) add_runs<BFLOAT16, UPDATES>(task, first, step, own, own_changes);
    else if (view.dtype == FLOAT32) add_runs<FLOAT32, UPDATES>(task, first, step, own, own_changes);
    else if (view.dtype == FLOAT16) add_runs<FLOAT16, UPDATES>(task, first, step, own, own_changes);
    const u32 in_runs = task.runs * VECTORS * (u32(sizeof(Vector)) / view.element_size);
#pragma unroll 1
    for (u64 at = first; at < view.elements - in_runs; at += step) {
      const u32 index = at < task.head ? at : at + in_runs;
      add_element(task, index, false, own);
      if (UPDATES) {
        add_element(task, index, true, own_changes);
        store_bits(snapshot_address(task, address_of(view, index)), view.element_size, bits_of(view, index));
      }
    }
  });
  reduce_sums(sums);
  if (UPDATES) reduce_sums(changes);
  each_thread([&](u32 thread) {
    if (thread == 0) store(task.results + block * sizeof(Sums), sums[0]);
    if (thread == 0 && UPDATES) store(task.results + (task.blocks + block) * sizeof(Sums), changes[0]);
  });
}

ENTRY(4) read_tensors(const Tasks tasks) {
  __shared__ Task task;
  __shared__ Sums sums[THREADS];
  read<false>(tasks, task, sums, sums);
}

// Also measures each weight's change since its snapshot, and refreshes the snapshot.
ENTRY(2) read_updates(const Tasks tasks) {
  __shared__ Task task;
  __shared__ Sums sums[THREADS], changes[THREADS];
  read<true>(tasks, task, sums, changes);
}

// Fingerprints, as fingerprint.rs defines them

INLINE u64 mixed(u64 word, u64 position) {
  word += (position + 1) * 0x9E3779B97F4A7C15;
  word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9;
  word = (word ^ word >> 27) * 0x94D049BB133111EB;
  return word ^ word >> 31;
}

// The results are a word for each sample, and start as zeros. With `blocks_per_sample` of 0, a thread takes a
// whole sample. Padded samples have one block at most.
struct Samples {
  View view;
  u64 results;
  u32 count, width, blocks_per_sample, is_padded;
};

// Of the positions `first`, `first + step` and so on: one more than the last that is not zero.
INLINE u64 unpadded_length(const View& view, u32 start, u32 width, u32 first, u32 step) {
  u64 length = 0;
#pragma unroll 1
  for (u64 at = first; at < width; at += step) length = bits_of(view, start + at) ? at + 1 : length;
  return length;
}

INLINE u64 mixed_sum(const View& view, u32 start, u32 length, u32 first, u32 step) {
  u64 sum = 0;
#pragma unroll 1
  for (u64 at = first; at < length; at += step) sum += mixed(bits_of(view, start + at), at);
  return sum;
}

ENTRY(4) read_samples(const Samples job) {
  __shared__ View view;
  __shared__ u64 lengths[THREADS], sums[THREADS];
  each_thread([&](u32 thread) {
    if (thread == 0) view = job.view;
  });
  if (job.blocks_per_sample == 0) {
    return each_thread([&](u32 thread) {
      const u32 sample = blockIdx.x * THREADS + thread, start = sample * job.width;
      if (sample >= job.count) return;
      const u32 length = job.is_padded ? unpadded_length(view, start, job.width, 0, 1) : job.width;
      store(job.results + sample * sizeof(u64), mixed_sum(view, start, length, 0, 1));
    });
  }
  const u32 sample = blockIdx.x / job.blocks_per_sample, start = sample * job.width;
  if (job.is_padded) {
    each_thread([&](u32 thread) { lengths[thread] = unpadded_length(view, start, job.width, thread, THREADS); });
    reduce(lengths, [](u64& longest, u64 other) { longest = other > longest ? other : longest; });
  }
  each_thread([&](u32 thread) {
    const u32 first = blockIdx.x % job.blocks_per_sample * THREADS + thread;
    sums[thread] = mixed_sum(view, start, job.is_padded ? lengths[0] : job.width, first, job.blocks_per_sample * THREADS);
  });
  reduce(sums, [](u64& total, u64 other) { total += other; });
  each_thread([&](u32 thread) {
    if (thread == 0) add_to(job.results + sample * sizeof(u64), sums[0]);
  });
}

// Dead units

// The view's outermost axis runs over the units. The results are a byte for each, and start as zeros.
struct Units {
  View view;
  u64 results;
  u32 count, width, threads_per_unit, are_adjacent;
};

// A unit is read only until it is seen to be on, so a healthy layer costs next to nothing.
ENTRY(4) read_units(const Units job) {
  __shared__ View view;
  each_thread([&](u32 thread) {
    if (thread == 0) view = job.view;
  });
  each_thread([&](u32 thread) {
    const u32 own = blockIdx.x * THREADS + thread;
    if (own >= job.count * job.threads_per_unit) return;
    // Neighbouring threads read neighbouring elements.
    const u32 unit = job.are_adjacent ? own % job.count : own / job.threads_per_unit;
    const u32 first = job.are_adjacent ? own / job.count : own % job.threads_per_unit;
#pragma unroll 1
    for (u64 at = first; at < job.width && !load_flag(job.results + unit); at += job.threads_per_unit) {
      // Without the sign's bit, since a negative zero is off too.
      if (bits_of(view, unit * job.width + at) << (65 - 8 * view.element_size)) store<u8>(job.results + unit, 1);
    }
  });
}

// Class tallies

constexpr u32 TARGETS_PER_THREAD = 16;

// The results are a u32 for each class, and start as zeros.
struct Classes {
  View view;
  u64 results;
  long long ignored;
  u32 count, has_ignored;
};

ENTRY(4) read_classes(const Classes job) {
  __shared__ View view;
  each_thread([&](u32 thread) {
    if (thread == 0) view = job.view;
  });
  each_thread([&](u32 thread) {
    // Neighbours are often equal, as in a segmentation mask, and then share one atomic addition.
    u32 last = 0, repeats = 0;
    const u64 first = u64(blockIdx.x * THREADS + thread) * TARGETS_PER_THREAD;
#pragma unroll 1
    for (u64 at = first; at < first + TARGETS_PER_THREAD && at < view.elements; ++at) {
      const long long target = load<long long>(address_of(view, at));
      if (job.has_ignored && target == job.ignored) continue;
      const u32 own = target < 0 ? 0 : target < job.count ? target : job.count - 1;
      if (own != last && repeats) add_to(job.results + last * sizeof(u32), repeats);
      repeats = own == last ? repeats + 1 : 1;
      last = own;
    }
    if (repeats) add_to(job.results + last * sizeof(u32), repeats);
  });
}

// The way to the host

// The host fills its memory with this word, and knows by it what has not arrived yet.
constexpr u64 MARK = 0x7A3C91E5D04B86F1;

enum Content : u32 { SUMS, WORDS, TALLY };

// `count` is of `Sums`, of words, or of vectors of four classes' counts.
struct Parcel {
  u64 from, to;
  u32 content, count;
};

struct Tally {
  double valid, distinct, weighted_logs;
};

INLINE void publish(u64 address, u64 word) { store(address, word == MARK ? word ^ 1 : word); }

template <class T> INLINE void publish_all(u64 address, const T& result) {
  each_thread([&](u32 thread) {
    if (thread >= sizeof(T) / sizeof(u64)) return;
    u64 word;
    memcpy(&word, reinterpret_cast<const u8*>(&result) + thread * sizeof(u64), sizeof(u64));
    publish(address + thread * sizeof(u64), word);
  });
}

// A block takes one parcel. The table and the parcels' destinations are in the host's memory.
ENTRY(4) gather(const u64 table) {
  __shared__ Parcel parcel;
  __shared__ Sums sums[THREADS];
  __shared__ Tally tallies[THREADS];
  each_thread([&](u32 thread) {
    if (thread == 0) parcel = load<Parcel>(table + blockIdx.x * sizeof(Parcel));
  });
  if (parcel.content == SUMS) {
    each_thread([&](u32 thread) {
      Sums own = thread < parcel.count ? load<Sums>(parcel.from + thread * sizeof(Sums)) : no_sums(0, FLOAT64);
#pragma unroll 1
      for (u32 at = thread + THREADS; at < parcel.count; at += THREADS) merge_sums(own, load<Sums>(parcel.from + at * sizeof(Sums)));
      sums[thread] = own;
    });
    reduce_sums(sums);
    publish_all(parcel.to, sums[0]);
  } else if (parcel.content == WORDS) {
    each_thread([&](u32 thread) {
#pragma unroll 1
      for (u32 at = thread; at < parcel.count; at += THREADS) publish(parcel.to + at * sizeof(u64), load<u64>(parcel.from + at * sizeof(u64)));
    });
  } else {
    each_thread([&](u32 thread) {
      Tally own{};
#pragma unroll 1
      for (u32 at = thread; at < parcel.count; at += THREADS) {
        const Vector counts = load<Vector>(parcel.from + at * sizeof(Vector));
#pragma unroll
        for (const u32 count : counts.words) {
          if (count) own = {own.valid + count, own.distinct + 1, own.weighted_logs + count * log(static_cast<double>(count))};
        }
      }
      tallies[thread] = own;
    });
    reduce(tallies, [](Tally& total, const Tally& other) {
      total = {total.valid + other.valid, total.distinct + other.distinct, total.weighted_logs + other.weighted_logs};
    });
    publish_all(parcel.to, tallies[0]);
  }
}
