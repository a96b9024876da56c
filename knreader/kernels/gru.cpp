// The packed GRU and attention over a memory. nbs/kernels/01_bigru.ipynb explains each section.

// Section: numbers
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/CPUBlas.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>
#include <algorithm>
#include <bit>
#include <future>
#include <map>
#include <mutex>
#ifdef __linux__
#include <sys/mman.h>
#endif
#ifdef __SSE__
#include <xmmintrin.h>
#endif
using at::Tensor;
using Tensors = std::vector<Tensor>;
using std::bit_cast;

enum class Bf16 : uint16_t {};
inline float load(float x) { return x; }
inline float load(Bf16 x) { return bit_cast<float>(uint32_t(x) << 16); }
inline void store(float* to, float x) { *to = x; }
inline void store(Bf16* to, float x) { *to = Bf16((bit_cast<uint32_t>(x) + 0x8000) >> 16); }
template <class T> T* data(const Tensor& tensor) { return static_cast<T*>(tensor.data_ptr()); }

inline float sigmoid(float x) {
  x = x < -30.f ? 30.f : x > 30.f ? -30.f : -x;
  float shifted = x * 1.44269504f + 12582912.f;  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
  float k = shifted - 12582912.f, f = x - k * 0.693359375f + k * 2.12194440e-4f;
  float series = 1 + f * (1 + f * (1.f / 2 + f * (1.f / 6 + f * (1.f / 24 + f * (1.f / 120 + f * (1.f / 720))))));
  return 1 / (1 + series * bit_cast<float>((bit_cast<uint32_t>(shifted) + 127) << 23));
}

// Section: memory
static std::mutex& pool_lock = *new std::mutex;  // never destroyed: tensors may outlive the library's statics
static auto& pool = *new std::multimap<size_t, void*>;

Tensor pooled(int64_t rows, int64_t columns, at::ScalarType type) {
  size_t size = std::max<size_t>(rows * columns * c10::elementSize(type), 64);
  void* block;
  std::lock_guard guard(pool_lock);
  if (auto fit = pool.lower_bound(size); fit != pool.end() && fit->first <= 3 * size) {
    std::tie(size, block) = *fit;
    pool.erase(fit);
  } else {
    if (fit != pool.begin() && 2 * (--fit)->first >= size) {  // the block that this one outgrew
      c10::free_cpu(fit->second);
      pool.erase(fit);
    }
    block = c10::alloc_cpu(size += size / 4);
#ifdef MADV_HUGEPAGE
    if (size >> 22) madvise((void*)((uintptr_t(block) + 65535) & ~65535), size - 65536, MADV_HUGEPAGE);
#endif
  }
  auto give_back = [size](void* freed) { std::lock_guard guard(pool_lock); pool.emplace(size, freed); };
  return at::from_blob(block, {rows, columns}, give_back, at::dtype(type));
}

void release() {
  std::lock_guard guard(pool_lock);
  for (auto& [size, block] : pool) c10::free_cpu(block);
  pool.clear();
}

struct FlushDenormals {
#ifdef __SSE__
  unsigned before = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(before | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(before); }
#endif
};

template <class Work> void each_direction(Work work) {
  auto some = [&](int64_t first, int64_t last) {
    c10::InferenceMode no_autograd;
    [[maybe_unused]] FlushDenormals flush;
    for (int64_t direction = first; direction < last; direction++) work(direction);
    at::native::cpublas::brgemm_release(/* the matrix unit, on processors with AMX */ true);
  };
#ifdef _OPENMP
  at::parallel_for(0, 2, 1, some);
#else  // as with Apple's compiler, where parallel_for would stay on one thread
  if (at::get_num_threads() < 2) return some(0, 2);
  auto second = std::async(std::launch::async, some, 1, 2);
  some(0, 1);
  second.get();
#endif
}

// Rows of the table of input products are visited in no order that the processor could foresee.
template <class T> inline void prefetch(const T* start, int64_t count) {
  for (int64_t j = 0; j < count; j += 64 / sizeof(T)) __builtin_prefetch(start + j, 0, 2);
}

// Section: products
#ifdef __AVX512F__
constexpr int64_t PANEL = 64;  // columns: four vector registers
#else
constexpr int64_t PANEL = 32;  // the same, where a register is half as wide
#endif
constexpr int64_t TILE = 96, BLOCK = 384;
template <class T> constexpr auto TYPE = sizeof(T) == 2 ? at::kBFloat16 : at::kFloat;

// The right-hand side of products, with up to `depth` rows.
template <class T> struct Panels {
  using Operand = std::conditional_t<BF16_INSTRUCTIONS, T, float>;
  static constexpr bool WIDEN = sizeof(Operand) > sizeof(T);
  static constexpr int64_t PAIR = 4 / sizeof(Operand);
  static Operand operand(T x) { if constexpr (WIDEN) return load(x); else return x; }
  int64_t depth, width;
  Tensor panels;
  Panels(int64_t depth, int64_t width)
      : depth(depth), width(width), panels(pooled(depth, width + PANEL, TYPE<Operand>)) {}
  explicit Panels(const Tensor& matrix) : Panels(matrix.size(0), matrix.size(1)) {
    fill(data<T>(matrix.to(TYPE<T>).contiguous()), depth, depth);
  }
  void fill(const T* from, int64_t rows, int64_t padded) {
    depth = padded;
    for (int64_t left = 0; left < width; left += PANEL) {
      Operand* __restrict to = data<Operand>(panels) + left * depth;
      const int64_t count = std::min(PANEL, width - left), whole = rows / PAIR * PAIR;
      for (int64_t i = 0; i < whole; i += PAIR)
        for (int64_t j = 0; j < count; j++)
          for (int64_t p = 0; p < PAIR; p++) to[i * PANEL + j * PAIR + p] = operand(from[(i + p) * width + left + j]);
      std::fill(to + whole * PANEL, to + depth * PANEL, Operand{});
      for (int64_t j = 0; whole < rows && j < count; j++)
        to[whole * PANEL + j * PAIR] = operand(from[whole * width + left + j]);
    }
  }
  // out = left * this, or out += left * this
  void multiply(const T* left, int64_t rows, float* out, bool add) const {
    using Torch = std::conditional_t<PAIR == 2, at::BFloat16, float>;
    std::vector<Operand> wide(WIDEN ? std::min(TILE, rows) * depth : 0);
    for (int64_t top = 0; top < rows; top += TILE) {
      const int64_t height = std::min(TILE, rows - top);
      if (WIDEN) std::transform(left + top * depth, left + (top + height) * depth, wide.data(), operand);
      const auto* tile = WIDEN ? (const Torch*)wide.data() : (const Torch*)left + top * depth;
      for (int64_t j = 0; j < width; j += PANEL)
        at::native::cpublas::brgemm(height, std::min(PANEL, width - j), depth, depth, PANEL, width, add, tile,
                                    data<Torch>(panels) + j * depth, out + top * width + j, PAIR == 2);
    }
  }
};

// sum += transpose(left) * right, for up to BLOCK rows of each
template <class T> void add_outer(const Tensor& sum, const T* left, const T* right, int64_t rows) {
  const int64_t height = sum.size(0), depth = (rows + 31) / 32 * 32;  // each shape is compiled, so we keep to a few
  Panels<T> panels(BLOCK, sum.size(1));
  panels.fill(right, rows, depth);
  Tensor transposed = pooled(height, BLOCK, TYPE<T>);
  T* __restrict to = data<T>(transposed);
  for (int64_t top = 0; top < depth; top += 16)
    for (int64_t j = 0; j < height; j++) {
      if (top + 16 <= rows) for (int64_t i = 0; i < 16; i++) to[j * depth + top + i] = left[(top + i) * height + j];
      else for (int64_t i = top; i < top + 16; i++) to[j * depth + i] = i < rows ? left[i * height + j] : T{};
    }
  panels.multiply(to, height, data<float>(sum), true);
}

// Section: cell
template <class T>
inline void cell(int64_t H, const T* a, float* b, const float* bias_n, float* h, T* kept, T* next) {
  float *r = b, *z = b + H, *n = b + 2 * H;  // three short loops overlap better in the processor than one long chain
#pragma omp simd
  for (int64_t j = 0; j < 2 * H; j++) store(kept + j, b[j] = sigmoid(load(a[j]) + b[j]));
#pragma omp simd
  for (int64_t j = 0; j < H; j++) {
    const float b_n = n[j] + bias_n[j];
    store(kept + 3 * H + j, b_n);
    n[j] = 2 * sigmoid(2 * (load(a[2 * H + j]) + r[j] * b_n)) - 1;
  }
#pragma omp simd
  for (int64_t j = 0; j < H; j++) {
    store(next + j, h[j] = n[j] + z[j] * (h[j] - n[j]));
    store(kept + 2 * H + j, n[j]);
  }
}

template <class T>
inline void cell_backward(int64_t H, const T* kept, const T* h, float* g, float* d_a, T* d_b, float* d_bias_n) {
#pragma omp simd
  for (int64_t j = 0; j < H; j++) {
    int64_t jz = H + j, jn = 2 * H + j;
    float r = load(kept[j]), z = load(kept[jz]), n = load(kept[jn]), b_n = load(kept[3 * H + j]);
    float d_n = g[j] * (1 - z) * (1 - n * n);
    float d_z = g[j] * (load(h[j]) - n) * z * (1 - z);
    float d_r = d_n * b_n * r * (1 - r);
    d_a[j] += d_r, d_a[jz] += d_z, d_a[jn] += d_n;
    store(d_b + j, d_r), store(d_b + jz, d_z), store(d_b + jn, d_n * r);
    d_bias_n[j] += d_n * r;
    g[j] *= z;
  }
}

// One direction's arguments: the packed layout, with its reads sorted by row, then the initial state and the weights.
struct Direction {
  static constexpr int64_t ARGUMENTS = 9;
  const int64_t *sizes, *inputs, *read_row, *read_slot;
  int64_t steps, rows, reads, H;
  Tensor initial, input_weight, state_weight, input_bias, state_bias;
  explicit Direction(const Tensor* t)
      : sizes(data<int64_t>(t[0])), inputs(data<int64_t>(t[1])), read_row(data<int64_t>(t[2])),
        read_slot(data<int64_t>(t[3])), steps(t[0].numel()), rows(t[1].numel()), reads(t[2].numel()), H(t[6].size(1)),
        initial(t[4]), input_weight(t[5]), state_weight(t[6]), input_bias(t[7]), state_bias(t[8]) {}
  bool from_zero(int64_t step) const { return step == 0 && initial.numel() == 0; }
  bool shares(const Tensor& vectors) const { return vectors.size(0) < rows; }  // fewer input vectors than tokens
  // The input vectors of `count` rows from `first` on, copied next to each other.
  template <class T> const T* gather(const Tensor& vectors, int64_t first, int64_t count, T* to) const {
    const int64_t width = vectors.size(1);
    for (int64_t i = 0; i < count; i++) std::copy_n(data<T>(vectors) + inputs[first + i] * width, width, to + i * width);
    return to;
  }
};

// Section: forward
template <class T>
void forward(const Direction& d, const Tensor& vectors, const Tensor& befores, const Tensor& kepts,
             bool keep, float* out) {
  const int64_t H = d.H, widest = d.sizes[0], distinct = vectors.size(0);
  const Panels<T> input_weight(d.input_weight.t()), state_weight(d.state_weight.t());
  const bool shared = d.shares(vectors);
  Tensor table = pooled(shared ? distinct : TILE, 3 * H, TYPE<T>), products = pooled(TILE + 1, 3 * H, at::kFloat);
  Tensor gathered = pooled(TILE, vectors.size(1), TYPE<T>);
  Tensor states = pooled(widest, H, at::kFloat), biases = d.input_bias.clone();
  biases.slice(0, 0, 2 * H).add_(d.state_bias.slice(0, 0, 2 * H));
  T *a = data<T>(table), *before = data<T>(befores), *kept = data<T>(kepts);
  float *h = data<float>(states), *b = data<float>(products), *bias = data<float>(biases);
  float* bias_n = data<float>(d.state_bias) + 2 * H;
  T* unused = (T*)(b + TILE * 3 * H);

  auto input_products = [&](const T* x, int64_t height, T* to) {
    input_weight.multiply(x, height, b, false);
    for (int64_t i = 0; i < height; i++)
      for (int64_t j = 0; j < 3 * H; j++) store(to + i * 3 * H + j, b[i * 3 * H + j] + bias[j]);
  };
  for (int64_t top = 0; shared && top < distinct; top += TILE)
    input_products(data<T>(vectors) + top * vectors.size(1), std::min(TILE, distinct - top), a + top * 3 * H);
  if (d.from_zero(0)) states.zero_();
  else states.copy_(d.initial);
  for (int64_t j = 0; j < widest * H; j++) store(before + j, h[j]);

  for (int64_t step = 0, first = 0, read = 0; step < d.steps; first += d.sizes[step++]) {
    const int64_t size = d.sizes[step], going_on = step + 1 < d.steps ? d.sizes[step + 1] : 0;
    T *now = before + (keep ? first * H : 0), *next = before + (keep ? (first + size) * H : 0);
    for (int64_t top = 0; top < size; top += TILE) {
      const int64_t height = std::min(TILE, size - top);
      if (!shared) input_products(d.gather(vectors, first + top, height, data<T>(gathered)), height, a);
      if (d.from_zero(step)) std::fill_n(b, height * 3 * H, 0.f);
      else state_weight.multiply(now + top * H, height, b, false);
      for (int64_t i = top; i < top + height; i++) {
        const int64_t row = first + i;
        if (shared) prefetch(a + d.inputs[std::min(row + 3, d.rows - 1)] * 3 * H, 3 * H);
        cell(H, a + (shared ? d.inputs[row] : i - top) * 3 * H, b + (i - top) * 3 * H, bias_n, h + i * H,
             kept + (keep ? row * 4 * H : 0), i < going_on ? next + i * H : unused);
        for (; read < d.reads && d.read_row[read] == row; read++)
          std::copy_n(h + i * H, H, out + d.read_slot[read] * 2 * H);
      }
    }
  }
}

// Returns the states that were read, then `before` and `kept` for each direction.
Tensors both_forward(const Tensor& vectors, at::TensorList arguments, bool keep) {
  const auto type = vectors.scalar_type();
  const int64_t H = arguments[6].size(1);
  Tensors results{pooled(arguments[2].numel(), 2 * H, at::kFloat)};
  for (auto first : {int64_t(0), Direction::ARGUMENTS}) {
    const int64_t rows = arguments[first + 1].numel();
    results.push_back(pooled(keep ? rows : *data<int64_t>(arguments[first]), H, type));
    results.push_back(pooled(keep ? rows : 1, 4 * H, type));
  }
  each_direction([&](int64_t n) {
    auto run = type == at::kFloat ? forward<float> : forward<Bf16>;
    Direction d(arguments.data() + n * Direction::ARGUMENTS);
    run(d, vectors, results[1 + 2 * n], results[2 + 2 * n], keep, data<float>(results[0]) + n * H);
  });
  return results;
}

// Section: backward
template <class T>
void backward(const Direction& d, const Tensor& vectors, T* before, T* kept, const float* d_out, Tensor* results) {
  const int64_t H = d.H, distinct = vectors.size(0), width = vectors.size(1);
  const Panels<T> input_weight(d.input_weight), state_weight(d.state_weight);
  Tensor &d_vectors = results[0], &d_states = results[1], &d_input_weight = results[2], &d_state_weight = results[3];
  const bool shared = d.shares(vectors);
  Tensor d_table = pooled(shared ? distinct : 1, 3 * H, at::kFloat).zero_();
  Tensor a_block = pooled(BLOCK, 3 * H, TYPE<T>), b_block = pooled(BLOCK, 3 * H, TYPE<T>);
  Tensor gathered = pooled(BLOCK, width, TYPE<T>), d_gathered = pooled(BLOCK, width, at::kFloat);
  float *g = data<float>(d_states), *d_a = data<float>(d_table), *d_x = data<float>(d_vectors);
  float *d_input_bias = data<float>(results[4]), *d_bias = data<float>(results[5]);
  int64_t read = d.reads - 1, held = 0, lowest = d.rows;  // a block's last `held` rows start at the row `lowest`
  auto top_of = [&](const Tensor& block) { return data<T>(block) + (BLOCK - held) * 3 * H; };
  auto as_operands = [&](const float* exact, int64_t height, T* to) {  // the bias takes its gradient before the rounding
    for (int64_t i = 0; i < height; i++, exact += 3 * H, to += 3 * H)
      for (int64_t j = 0; j < 3 * H; j++) d_input_bias[j] += exact[j], store(to + j, exact[j]);
  };
  auto through_input_products = [&](const T* x, const T* d_products, int64_t height, float* to) {
    add_outer(d_input_weight, x, d_products, height);
    input_weight.multiply(d_products, height, to, false);
  };
  auto flush = [&](bool has_states) {
    if (held && has_states) add_outer(d_state_weight, before + lowest * H, top_of(b_block), held);
    if (held && !shared) {
      float* found = data<float>(d_gathered);
      through_input_products(d.gather(vectors, lowest, held, data<T>(gathered)), top_of(a_block), held, found);
      for (int64_t i = 0; i < held; i++)
        for (int64_t j = 0; j < width; j++) d_x[d.inputs[lowest + i] * width + j] += found[i * width + j];
    }
    held = 0;
  };
  if (!shared) d_vectors.zero_();

  for (int64_t step = d.steps - 1, first = d.rows; step >= 0; step--) {
    first -= d.sizes[step];
    for (int64_t bottom = d.sizes[step]; bottom > 0; bottom -= TILE) {
      const int64_t height = std::min(TILE, bottom), top = bottom - height;
      if (held + height > BLOCK || d.from_zero(step)) flush(true);
      held += height, lowest -= height;
      for (int64_t i = bottom - 1; i >= top; i--) {
        const int64_t row = first + i, ahead = std::max<int64_t>(row - 4, 0);
        if (shared) prefetch(d_a + d.inputs[ahead] * 3 * H, 3 * H);
        prefetch(kept + ahead * 4 * H, 4 * H), prefetch(before + ahead * H, H);
        for (; read >= 0 && d.read_row[read] == row; read--)
          for (int64_t j = 0; j < H; j++) g[i * H + j] += d_out[d.read_slot[read] * 2 * H + j];
        cell_backward(H, kept + row * 4 * H, before + row * H, g + i * H, d_a + (shared ? d.inputs[row] * 3 * H : 0),
                      top_of(b_block) + (i - top) * 3 * H, d_bias + 2 * H);
        if (!shared) as_operands(d_a, 1, top_of(a_block) + (i - top) * 3 * H), std::fill_n(d_a, 3 * H, 0.f);
      }
      if (d.from_zero(step)) flush(false);
      else state_weight.multiply(top_of(b_block), height, g + top * H, true);
    }
  }
  flush(true);

  for (int64_t top = 0; shared && top < distinct; top += BLOCK) {
    const int64_t height = std::min(BLOCK, distinct - top);
    as_operands(d_a + top * 3 * H, height, data<T>(a_block));
    through_input_products(data<T>(vectors) + top * width, data<T>(a_block), height, d_x + top * width);
  }
  std::copy_n(d_input_bias, 2 * H, d_bias);  // the two biases of r and of z have one gradient
}

// Returns, for each direction, the gradients of the vectors, the initial state and the four transposed weights.
Tensors both_backward(const Tensor& vectors, at::TensorList arguments, at::TensorList saved, const Tensor& d_out) {
  const auto type = vectors.scalar_type();
  const int64_t H = arguments[6].size(1);
  Tensors results;
  for (auto first : {int64_t(0), Direction::ARGUMENTS}) {
    results.push_back(pooled(vectors.size(0), vectors.size(1), at::kFloat));
    results.push_back(pooled(*data<int64_t>(arguments[first]), H, at::kFloat));
    for (int64_t n = 5; n < 9; n++) results.push_back(at::zeros(arguments[first + n].t().sizes(), at::kFloat));
  }
  each_direction([&](int64_t n) {
    Direction d(arguments.data() + n * Direction::ARGUMENTS);
    results[6 * n + 1].zero_();
    const Tensor &before = saved[2 * n], &kept = saved[2 * n + 1];
    const float* incoming = data<float>(d_out) + n * H;
    if (type == at::kFloat) backward(d, vectors, data<float>(before), data<float>(kept), incoming, &results[6 * n]);
    else backward(d, vectors, data<Bf16>(before), data<Bf16>(kept), incoming, &results[6 * n]);
  });
  return results;
}

// Section: attention
template <class Work> void each_pair(const Tensor& ours, const Tensor& theirs, Work work) {
  const int64_t questions = ours.size(0), M = ours.size(1), P = theirs.size(1);
  const int64_t *left = data<int64_t>(ours), *right = data<int64_t>(theirs);
  [[maybe_unused]] FlushDenormals flush;
  for (int64_t q = 0; q < questions; q++)
    for (int64_t top = 0; top < P; top += 16)  // a few rows at a time stay in the nearest cache
      for (int64_t m = q * M; m < (q + 1) * M; m++)
        for (int64_t p = top; left[m] >= 0 && p < std::min(top + 16, P); p++)
          if (right[q * P + p] >= 0) work(m * P + p, left[m], right[q * P + p]);
}

Tensor dots(const Tensor& left, const Tensor& ours, const Tensor& right, const Tensor& theirs) {
  Tensor result = at::zeros({ours.size(0), ours.size(1), theirs.size(1)}, at::kFloat);
  float *out = data<float>(result), *x = data<float>(left), *y = data<float>(right);
  each_pair(ours, theirs, [=, W = right.size(1)](int64_t pair, int64_t i, int64_t k) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t j = 0; j < W; j++) sum += x[i * W + j] * y[k * W + j];
    out[pair] = sum;
  });
  return result;
}

Tensor mix(const Tensor& weights, int64_t rows, const Tensor& ours, const Tensor& right, const Tensor& theirs) {
  Tensor result = pooled(rows, right.size(1), at::kFloat).zero_();
  float *out = data<float>(result), *w = data<float>(weights), *y = data<float>(right);
  each_pair(ours, theirs, [=, W = right.size(1)](int64_t pair, int64_t i, int64_t k) {
    const float weight = w[pair];
#pragma omp simd
    for (int64_t j = 0; j < W; j++) out[i * W + j] += weight * y[k * W + j];
  });
  return result;
}

TORCH_LIBRARY(knreader, library) {
  library.def("forward", both_forward).def("backward", both_backward).def("release", release);
  library.def("dots", dots).def("mix", mix);
}
