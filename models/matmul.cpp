#include "models/matmul.h"

#include <fmt/core.h>

#include <array>
#include <map>
#include <oneapi/dnnl/dnnl.hpp>

#include "base/error.h"

// Declared here because <omp.h> belongs to the compiler, and the runtime is oneDNN's.
extern "C" void omp_set_num_threads(int);
extern "C" void omp_set_dynamic(int);

namespace stepwell::models {
namespace {

// One compiled shape.
struct Product {
  dnnl::matmul primitive;
  std::unordered_map<int, dnnl::memory> arguments;
};

dnnl::memory::desc describe(const Matrix& matrix) {
  using Tag = dnnl::memory::format_tag;
  // A vector is its own transpose, and oneDNN must not have to guess its layout from the strides.
  const bool transposed = matrix.transposed && matrix.rows > 1 && matrix.columns > 1;
  return {
      {matrix.rows, matrix.columns}, dnnl::memory::data_type::f32, transposed ? Tag::ba : Tag::ab};
}

Product compile(const dnnl::engine& engine, const Matrix& a, const Matrix& b) {
  const dnnl::memory::desc result = describe({nullptr, a.rows, b.columns});
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);
#if DNNL_VERSION_MAJOR >= 3
  const dnnl::matmul::primitive_desc plan(engine, describe(a), describe(b), result, attributes);
#else
  const dnnl::matmul::primitive_desc plan({describe(a), describe(b), result}, attributes, engine);
#endif
  return {dnnl::matmul(plan),
          {{DNNL_ARG_SRC, {describe(a), engine, nullptr}},
           {DNNL_ARG_WEIGHTS, {describe(b), engine, nullptr}},
           {DNNL_ARG_DST, {result, engine, nullptr}},
           {DNNL_ARG_SCRATCHPAD, {plan.scratchpad_desc(), engine}}}};
}

}  // namespace

struct Matmul::Impl {
  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
  std::map<std::array<std::int64_t, 5>, Product> products;
};

Matmul::Matmul(int threads) {
  omp_set_dynamic(0);
  omp_set_num_threads(threads);
  impl_ = std::make_unique<Impl>();
}

Matmul::~Matmul() = default;

void Matmul::multiply(const Matrix& a, const Matrix& b, float* product) try {
  const std::array<std::int64_t, 5> key{a.rows, a.columns, b.columns, a.transposed, b.transposed};
  auto found = impl_->products.find(key);
  if (found == impl_->products.end()) {
    found = impl_->products.emplace(key, compile(impl_->engine, a, b)).first;
  }
  auto& [primitive, arguments] = found->second;
  arguments[DNNL_ARG_SRC].set_data_handle(const_cast<float*>(a.data));
  arguments[DNNL_ARG_WEIGHTS].set_data_handle(const_cast<float*>(b.data));
  arguments[DNNL_ARG_DST].set_data_handle(product);
  primitive.execute(impl_->stream, arguments);
  impl_->stream.wait();
} catch (const dnnl::error& error) {
  throw make_error(ErrorCode::kFailed, "oneDNN cannot multiply [{}, {}] by [{}, {}]: {}", a.rows,
                   a.columns, b.rows, b.columns, error.what());
}

std::string onednn_version() {
  const dnnl::version_t* version = dnnl::version();
  return fmt::format("{}.{}.{}", version->major, version->minor, version->patch);
}

}  // namespace stepwell::models
