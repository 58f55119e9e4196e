#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "catalog/catalog.h"
#include "tensorhaul/value.h"

// A wrapper subclass of torch.Tensor has no data of its own. Its pickle is an object whose
// attributes hold plain tensors, or further wrappers.
namespace tensorhaul::formats::torch {

// Copies to the catalog's metadata those plain values that say how to read its 8-bit or packed
// tensors, so that they outlive the tree when shards are joined or written as safetensors:
//  - Under its name, each wrapper that holds such a tensor, as torchao describes one in JSON. The
//    class is "_type", the attributes are "_data", and "_tensor_data_names" lists the tensors.
//  - Under a weight's name with kFormatNote, bitsandbytes' `weight_format`, unless it is "row".
//  - Under a weight's name with kScaleNote, a scale that is a Python number.
void NoteQuantization(const Value& tree, Catalog& catalog);

// Replaces each wrapper whose name `is_tensor` by a tensor of that name.
void Unwrap(Value& tree, const std::function<bool(const std::string&)>& is_tensor);

}  // namespace tensorhaul::formats::torch
