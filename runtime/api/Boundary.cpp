#include "runtime/api/Boundary.h"

#include "runtime/spec/Embedded.h"

using namespace recurc;
using namespace recurc::runtime;

namespace {

std::string &lastError() {
  thread_local std::string message;
  return message;
}

bool isDType(recurc_dtype dtype) {
  return dtype >= 0 && dtype < static_cast<int>(kDTypeNames.size());
}

recurc_status statusOf(Error::Kind kind) {
  switch (kind) {
  case Error::Kind::InvalidSpec:
    return RECURC_INVALID_SPEC;
  case Error::Kind::InvalidArgument:
    return RECURC_INVALID_ARGUMENT;
  case Error::Kind::Unsupported:
    return RECURC_UNSUPPORTED;
  case Error::Kind::Device:
    return RECURC_DEVICE_ERROR;
  case Error::Kind::Io:
    return RECURC_IO_ERROR;
  case Error::Kind::Internal:
    break;
  }
  return RECURC_INTERNAL_ERROR;
}

} // namespace

namespace recurc::runtime {

recurc_status reportException() noexcept {
  try {
    throw;
  } catch (const Error &error) {
    lastError() = error.what();
    return statusOf(error.kind);
  } catch (const std::bad_alloc &) {
    lastError() = "out of memory";
    return RECURC_OUT_OF_MEMORY;
  } catch (const std::exception &error) {
    lastError() = std::string("internal error: ") + error.what();
    return RECURC_INTERNAL_ERROR;
  }
}

const Config &orDefault(const recurc_config *config) {
  static const Config defaults;
  return config != nullptr ? *config : defaults;
}

std::vector<Tensor> tensorsFrom(const recurc_tensor *tensors, size_t count) {
  std::vector<Tensor> copies;
  copies.reserve(count);
  for (size_t i = 0; i < count; ++i)
    copies.push_back(Tensor::from((&required(tensors, "tensors"))[i]));
  return copies;
}

std::vector<void *> addressesOf(const recurc_tensor *tensors, size_t count) {
  std::vector<void *> addresses;
  for (const recurc_tensor &tensor : std::span(tensors, count))
    addresses.push_back(tensor.data);
  return addresses;
}

void giveJson(const nlohmann::json &value, recurc_text **result) {
  recurc_text *&text = required(result, "json");
  text = new recurc_text{value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)};
}

} // namespace recurc::runtime

const char *recurc_version() { return kVersion; }
const char *recurc_last_error() { return lastError().c_str(); }

const char *recurc_dtype_name(recurc_dtype dtype) {
  return isDType(dtype) ? kDTypeNames[dtype].data() : nullptr;
}

size_t recurc_dtype_bytes(recurc_dtype dtype) {
  return isDType(dtype) ? bytesOf(static_cast<DType>(dtype)) : 0;
}

recurc_status recurc_dtype_parse(const char *name, recurc_dtype *dtype) {
  return guarded([&] {
    std::optional<DType> parsed = parseDType(requiredText(name, "name"));
    if (!parsed)
      throw unknownName("dtype", name, {kDTypeNames.begin(), kDTypeNames.end()});
    required(dtype, "dtype") = static_cast<recurc_dtype>(*parsed);
  });
}

const char *recurc_text_data(const recurc_text *text) { return text ? text->bytes.c_str() : ""; }
size_t recurc_text_size(const recurc_text *text) { return text ? text->bytes.size() : 0; }
void recurc_text_free(recurc_text *text) { delete text; }
