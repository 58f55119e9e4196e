#include "formats/deepspeed/state_file.h"

#include "base/fail.h"
#include "catalog/value_tree.h"
#include "formats/torch/reader.h"

namespace tensorhaul::formats::deepspeed {

StateFile::StateFile(const io::Location& file) : path_(file.key()) {
  Catalog catalog = torch::OpenFile(file.Open());
  tree_ = *catalog.tree;
  for (const StoredPtr& tensor : catalog.tensors) tensors_[tensor->name] = tensor;
}

const Value& StateFile::operator[](std::string_view key) const { return EntryOf(tree_, key); }

StoredPtr StateFile::Find(const Value& leaf) const {
  const auto found = leaf.kind == Value::Kind::kTensor ? tensors_.find(leaf.text) : tensors_.end();
  return found != tensors_.end() ? found->second : nullptr;
}

StoredPtr StateFile::At(const Value& leaf, std::string_view what) const {
  StoredPtr tensor = Find(leaf);
  if (tensor == nullptr) Fail(ErrorKind::kCorrupt, path_, "lacks {}", what);
  if (!tensor->unreadable.empty()) {
    Fail(ErrorKind::kUnsupported, path_, "{} cannot be read: {}", what, tensor->unreadable);
  }
  return tensor;
}

std::vector<Parameter> ParametersIn(const Value& shapes, const std::string& path) {
  if (shapes.kind == Value::Kind::kNone) return {};
  if (!shapes.is_dict()) Fail(ErrorKind::kCorrupt, path, "its parameters' shapes are in no dict");
  std::vector<Parameter> parameters;
  for (size_t i = 0; i < shapes.items.size(); i += 2) {
    Parameter& parameter = parameters.emplace_back(Parameter{KeyName(shapes.items[i], i / 2), {}});
    // A torch.Size is pickled as a call with a tuple.
    const Value* sizes = &shapes.items[i + 1];
    if (sizes->is_object() && sizes->items[Value::kArguments].items.size() == 1) {
      sizes = sizes->items[Value::kArguments].items.data();
    }
    for (const Value& size : sizes->items) {
      parameter.shape.push_back(size.kind == Value::Kind::kInt ? size.integer : -1);
    }
    const bool is_list = sizes->kind == Value::Kind::kTuple || sizes->kind == Value::Kind::kList;
    if (!is_list || !CheckedByteCount(parameter.shape, sizeof(double))) {
      Fail(ErrorKind::kCorrupt, path, "parameter {} has no valid shape", Quoted(parameter.name));
    }
  }
  return parameters;
}

}  // namespace tensorhaul::formats::deepspeed
