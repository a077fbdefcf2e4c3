#include "models/dataset.h"

#include <fmt/ranges.h>
#include <stepwell/text.h>
#include <xxhash.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <fstream>
#include <limits>

#include "base/error.h"
#include "models/kernels.h"

namespace stepwell::models {
namespace {

namespace fs = std::filesystem;

Bytes read_file(const fs::path& path) {
  std::error_code failure;
  const fs::file_status status = fs::status(path, failure);
  if (status.type() == fs::file_type::not_found) {
    const fs::path other = path.extension() == ".gz" ? fs::path(path).replace_extension()
                                                     : fs::path(path).concat(".gz");
    if (fs::is_regular_file(other, failure)) {
      throw invalid("does not exist; did you mean {}?", other.filename().string());
    }
    throw invalid("does not exist; check its path under `data`");
  }
  if (fs::is_directory(status)) throw invalid("is a folder; name an IDX or NPY file in it");
  if (!failure && !fs::is_regular_file(status)) throw invalid("is not a regular file");
  const std::uintmax_t size = fs::file_size(path, failure);
  if (failure) throw invalid("cannot be read: {}", failure.message());
  if (size > kMaxDataBytes) throw invalid("is over the limit of {}", format_bytes(kMaxDataBytes));

  Bytes bytes(size);
  errno = 0;
  std::ifstream file(path, std::ios::binary);
  if (!file.read(reinterpret_cast<char*>(bytes.span().data()), std::ssize(bytes.span()))) {
    throw invalid("cannot be read: {}",
                  errno != 0 ? std::generic_category().message(errno) : "it shrank meanwhile");
  }
  return bytes;
}

// The array's data is row-major and lies in `storage`.
Array read_array(const fs::path& path, Bytes& storage) try {
  storage = read_file(path);
  if (is_gzip(storage.span())) storage = gunzip(storage.span());
  Array array = parse_array(storage.span());
  if (array.shape.empty()) throw invalid("holds a single value, not a list of samples");
  if (array.column_major) {
    storage = to_row_major(array);
    array.data = storage.span();
    array.column_major = false;
  }
  return array;
} catch (const Error& error) {
  throw invalid("{} {}", path.string(), error.what());
} catch (const std::bad_alloc&) {
  throw invalid("{} does not fit in memory, where every rank keeps all the data", path.string());
}

std::int64_t row_width(const Array& array) { return element_count(array.shape) / array.shape[0]; }

void check_shapes(const DataFiles& files, const Array& inputs, const Array& labels) {
  const std::string inputs_name = files.inputs.string();
  const std::string labels_name = files.labels.string();
  if (row_width(labels) > 1 && row_width(inputs) == 1) {
    throw invalid("the inputs {} have the shape {} and the labels {} have {}; are they swapped?",
                  inputs_name, inputs.shape, labels_name, labels.shape);
  }
  if (row_width(labels) > 1) {
    throw invalid(
        "{} has the shape {}, but labels are one class number a sample; for one-hot "
        "rows, save labels.argmax(1)",
        labels_name, labels.shape);
  }
  if (inputs.shape.size() == 1) {
    throw invalid("{} has the shape {}, as labels do; inputs are [samples, features...]",
                  inputs_name, inputs.shape);
  }
  if (inputs.shape[0] != labels.shape[0]) {
    throw invalid("{} has {} labels but {} has {} samples; name two files of the same split",
                  labels_name, labels.shape[0], inputs_name, inputs.shape[0]);
  }
  if (constexpr std::int64_t kMost = std::numeric_limits<std::int32_t>::max();
      inputs.shape[0] > kMost) {
    throw invalid("{} has {} samples; the limit is {}", inputs_name, inputs.shape[0], kMost);
  }
}

std::string hash_text(std::span<const std::byte> bytes) {
  return fmt::format("xxh3 {:016x}", XXH3_64bits(bytes.data(), bytes.size()));
}

}  // namespace

Dataset::Dataset(DataFiles files) : files_(std::move(files)) {
  Bytes labels_file;
  const Array inputs = read_array(files_.inputs, file_);
  const Array labels = read_array(files_.labels, labels_file);
  check_shapes(files_, inputs, labels);
  width_ = row_width(inputs);
  take_labels(labels);
  if (inputs.dtype == DType::kU8) {
    bytes_ = inputs.data;
  } else {
    take_floats(inputs);
    file_ = {};
  }
}

void Dataset::take_labels(const Array& labels) {
  std::vector<double> values(static_cast<std::size_t>(labels.shape[0]));
  convert(labels, values);
  labels_.reserve(values.size());
  for (const double value : values) {
    if (!(value >= 0 && value < kMaxClasses) || value != std::floor(value)) {
      throw invalid(
          "{} has the label {} at index {}; number the classes 0, 1, 2 and so on, below {}",
          files_.labels.string(), value, labels_.size(), kMaxClasses);
    }
    labels_.push_back(static_cast<std::int32_t>(value));
  }
  classes_ = std::ranges::max(labels_) + 1;
}

void Dataset::take_floats(const Array& inputs) {
  floats_.resize(static_cast<std::size_t>(size() * width_));
  convert(inputs, floats_);
  const auto bad = std::ranges::find_if(floats_, [](float value) { return !std::isfinite(value); });
  if (bad != floats_.end()) {
    const std::int64_t at = bad - floats_.begin();
    throw invalid(
        "{} has {} in sample {}, feature {}; replace it or drop the sample", files_.inputs.string(),
        std::isnan(*bad) ? "NaN" : "a value that is infinite as float32", at / width_, at % width_);
  }
}

void Dataset::gather(Samples samples, float* rows) const {
  const auto width = static_cast<std::size_t>(width_);
  if (!bytes_.empty()) return gather_bytes(bytes_.data(), width, samples, rows);
  for (const std::uint32_t sample : samples)
    rows = std::copy_n(&floats_[sample * width], width, rows);
}

void Dataset::check_fits(std::int64_t width, std::int64_t classes) const {
  if (width_ != width) {
    throw invalid(
        "{} has {} values a sample but the training inputs have {}; name files of one data set",
        files_.inputs.string(), width_, width);
  }
  if (classes_ > classes) {
    throw invalid(
        "{} has the label {} but the training labels end at {}; name files of one data set",
        files_.labels.string(), classes_ - 1, classes - 1);
  }
}

std::string Dataset::inputs_fingerprint() const {
  return fmt::format("{} x {} {} ({})", size(), width_, bytes_.empty() ? "floats" : "bytes",
                     hash_text(bytes_.empty() ? std::as_bytes(std::span(floats_)) : bytes_));
}

std::string Dataset::labels_fingerprint() const {
  return fmt::format("{} labels of {} classes ({})", size(), classes_,
                     hash_text(std::as_bytes(std::span(labels_))));
}

}  // namespace stepwell::models
