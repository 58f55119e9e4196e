// Walks Python values into messages, and decoded items back into Python values.

#include "tensorhaul/internal/pack.h"

#include <algorithm>

#include "pack_memory.h"

namespace tensorhaul::binding {
namespace {

// What the `adapt` hook makes of an object; tensorhaul._extras.packing.Form has the details.
enum class Form { kSubstitute, kTensor, kArray, kNested, kPickle, kTimestamp, kJagged };

struct TooDeep : std::exception {};

// What the frames of messages point into.
struct Loans {
  std::vector<nb::object> owners;
  bool any_read_only = false;
  // The frames outlive the call, so torch may not move the tensors' memory.
  bool are_lasting = false;
};

pack::Bytes BytesOf(nb::handle bytes) {
  char* data = nullptr;
  Py_ssize_t size = 0;
  if (PyBytes_AsStringAndSize(bytes.ptr(), &data, &size) != 0) throw nb::python_error();
  return {reinterpret_cast<const std::byte*>(data), static_cast<size_t>(size)};
}

// Runs `work`, and says in its errors which value or buffer it was about.
template <typename Work>
auto About(const char* role, size_t index, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    throw Error(error.kind(), std::string(role) + " " + std::to_string(index), error.what());
  }
}

class Encoder {
 public:
  Encoder(Exchange& exchange, Loans& loans) : exchange_(exchange), loans_(loans) {}

  pack::Message Encode(nb::handle value) {
    message_ = {};
    try {
      Add(value, 0);
    } catch (const TooDeep&) {
      return pack::Message::OfPickle(BytesOf(nb::bytes(exchange_.hooks().attr("dumps")(value))));
    }
    return std::move(message_);
  }

 private:
  void Add(nb::handle value, int depth) {
    if (AddPrimitive(value.ptr())) return;
    if (depth >= pack::kMaxDepth) throw TooDeep();
    if (PyDict_CheckExact(value.ptr())) {
      AddDict(value, depth);
    } else if (PyList_Check(value.ptr())) {
      AddSequence(nb::borrow<nb::list>(value), depth);
    } else if (PyTuple_Check(value.ptr())) {
      AddSequence(nb::borrow<nb::tuple>(value), depth);
    } else if (std::optional<Borrowed> array = exchange_.BorrowArray(value)) {
      message_.AddTensor(Keep(std::move(*array)), pack::ArrayKind::kNumPy);
    } else if (std::optional<Borrowed> tensor = exchange_.BorrowTensor(value)) {
      message_.AddTensor(KeepTensor(value, std::move(*tensor)));
    } else {
      AddAdapted(exchange_.hooks().attr("adapt")(value), depth);
    }
  }

  bool AddPrimitive(PyObject* value) {
    if (value == Py_None) {
      message_.AddNone();
    } else if (PyBool_Check(value)) {
      message_.AddBool(value == Py_True);
    } else if (PyFloat_CheckExact(value)) {
      message_.AddFloat(PyFloat_AsDouble(value));
    } else if (PyBytes_CheckExact(value)) {
      message_.AddBytes(BytesOf(value));
    } else if (PyLong_CheckExact(value)) {
      return AddInt(value);
    } else if (PyUnicode_CheckExact(value)) {
      Py_ssize_t size = 0;
      const char* const text = PyUnicode_AsUTF8AndSize(value, &size);
      if (text == nullptr) return Unfit();
      message_.AddString({text, static_cast<size_t>(size)});
    } else {
      return false;
    }
    return true;
  }

  bool AddInt(PyObject* value) {
    int overflow = 0;
    const int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow == 0) {
      message_.AddInt(number);
      return true;
    }
    const uint64_t large = PyLong_AsUnsignedLongLong(value);
    if (PyErr_Occurred() != nullptr) return Unfit();
    message_.AddUnsigned(large);
    return true;
  }

  // A huge integer or a lone surrogate, which will be pickled.
  static bool Unfit() {
    PyErr_Clear();
    return false;
  }

  // Hooks run Python code, so a container may change while it is walked.
  static void CheckUnchanged(bool unchanged) {
    if (unchanged) return;
    throw Error(ErrorKind::kInvalidArgument, "", "a list or dict changed while it was encoded");
  }

  template <typename Sequence>
  void AddSequence(const Sequence& sequence, int depth) {
    const size_t count = sequence.size();
    message_.AddList(static_cast<int64_t>(count));
    for (size_t i = 0; i < count; ++i) {
      Add(nb::object(sequence[i]), depth + 1);
      CheckUnchanged(sequence.size() == count);
    }
  }

  void AddDict(nb::handle dict, int depth) {
    const Py_ssize_t count = PyDict_Size(dict.ptr());
    message_.AddMap(count);
    Py_ssize_t position = 0;
    for (Py_ssize_t i = 0; i < count; ++i) {
      PyObject* key = nullptr;
      PyObject* value = nullptr;
      CheckUnchanged(PyDict_Next(dict.ptr(), &position, &key, &value) != 0);
      const nb::object held = nb::borrow(value);
      Add(nb::borrow(key), depth + 1);
      Add(held, depth + 1);
      CheckUnchanged(PyDict_Size(dict.ptr()) == count);
    }
  }

  void AddAdapted(const nb::object& adapted, int depth) {
    const nb::object first = adapted[1];
    switch (static_cast<Form>(nb::cast<int>(adapted[0]))) {
      case Form::kSubstitute:
        Add(first, depth + 1);
        break;
      case Form::kTensor:
        message_.AddTensor(Dense(first));
        break;
      case Form::kArray: {
        Memory memory =
            exchange_.BorrowBytes(first, "array", 0, loans_.are_lasting ? &anchors_ : nullptr);
        const bool is_torch = nb::cast<bool>(adapted[4]);
        message_.AddArray({is_torch ? pack::ArrayKind::kTorch : pack::ArrayKind::kNumPy,
                           nb::cast<std::string>(adapted[2]), nb::cast<Dims>(adapted[3]),
                           memory.bytes});
        Keep({{}, memory.read_only, std::move(memory.owner)});
        break;
      }
      case Form::kNested: {
        std::vector<ConstTensorView> components;
        for (const nb::handle component : first) components.push_back(Dense(component));
        if (adapted[2].is_none()) {
          message_.AddNested(components, /*jagged=*/false);
        } else {
          message_.AddJagged(components, nb::cast<int64_t>(adapted[2]));
        }
        break;
      }
      case Form::kJagged: {
        const auto dim = nb::cast<int64_t>(adapted[3]);
        message_.AddJagged(internal::SplitJagged(Dense(first), dim, nb::cast<Dims>(adapted[2])),
                           dim);
        break;
      }
      case Form::kPickle:
        message_.AddPickle({BytesOf(nb::bytes(first)), nb::cast<bool>(adapted[2])});
        break;
      case Form::kTimestamp:
        message_.AddTimestamp({nb::cast<int64_t>(first), nb::cast<uint32_t>(adapted[2])});
        break;
    }
  }

  ConstTensorView Dense(nb::handle tensor) {
    std::optional<Borrowed> borrowed = exchange_.BorrowTensor(tensor);
    if (!borrowed)
      throw Error(ErrorKind::kUnsupported, "", "torch cannot export a tensor's memory");
    return KeepTensor(tensor, std::move(*borrowed));
  }

  ConstTensorView KeepTensor(nb::handle tensor, Borrowed borrowed) {
    if (loans_.are_lasting) loans_.owners.push_back(anchors_.Of(tensor));
    return Keep(std::move(borrowed));
  }

  ConstTensorView Keep(Borrowed borrowed) {
    loans_.owners.push_back(std::move(borrowed.owner));
    loans_.any_read_only |= borrowed.read_only;
    return std::move(borrowed.view);
  }

  Exchange& exchange_;
  Loans& loans_;
  Anchors anchors_{exchange_};
  pack::Message message_;
};

// Nothing that is decoded is garbage, yet its many new objects would start collections of the whole
// heap, which take as long as the decoding.
class CollectorPause {
 public:
  CollectorPause() = default;
  CollectorPause(const CollectorPause&) = delete;
  CollectorPause& operator=(const CollectorPause&) = delete;
  ~CollectorPause() {
    if (was_enabled_) PyGC_Enable();
  }

 private:
  const bool was_enabled_ = PyGC_Disable() != 0;
};

// What holds for all the values of one call.
struct Decoding {
  bool allow_pickle = false;
  bool copy = false;
  // Jagged tensors with equal offsets get one tensor of them, without which they cannot be
  // combined.
  std::map<Dims, nb::object> offsets{};
  // The samples of a batch have the same keys.
  std::map<std::string, nb::object, std::less<>> keys{};
};

// A visitor of items whose bytes lie in `memories`: one packed buffer, or one for each frame.
class Decoder {
 public:
  Decoder(Exchange& exchange, std::span<const Memory> memories, Decoding& decoding)
      : exchange_(exchange), memories_(memories), decoding_(decoding) {}

  nb::object Make(const pack::Item& item) { return std::visit(*this, item.value); }

  nb::object operator()(std::nullptr_t) const { return nb::none(); }
  nb::object operator()(bool value) const { return nb::bool_(value); }
  nb::object operator()(int64_t value) const { return nb::int_(value); }
  nb::object operator()(uint64_t value) const { return nb::int_(value); }
  nb::object operator()(double value) const { return nb::float_(value); }
  nb::object operator()(std::string_view text) const { return nb::str(text.data(), text.size()); }
  nb::object operator()(pack::Bytes bytes) const { return nb::bytes(bytes.data(), bytes.size()); }
  nb::object operator()(pack::Timestamp time) const {
    return Hook("make_datetime")(time.seconds, time.nanoseconds);
  }
  nb::object operator()(const pack::Array& array) {
    if (!decoding_.copy) return exchange_.Wrap(array, Holder(array.bytes));
    const Memory own = Memory::CopyOf(array.bytes);
    return exchange_.Wrap({array.kind, array.dtype, array.shape, own.bytes}, own);
  }

  nb::object operator()(const pack::List& items) {
    nb::list list;
    for (const pack::Item& item : items) list.append(Make(item));
    return list;
  }

  nb::object operator()(const pack::Map& map) {
    nb::dict dict;
    bool marked = false;
    for (size_t i = 0; i < map.keys.size(); ++i) {
      const auto* const text = std::get_if<std::string_view>(&map.keys[i].value);
      marked |= text != nullptr && *text == "__tq_tensordict__";
      const nb::object key = MakeKey(map.keys[i]);
      if (PyDict_SetItem(dict.ptr(), key.ptr(), Make(map.values[i]).ptr()) == 0) continue;
      if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw nb::python_error();
      PyErr_Clear();
      throw Error(ErrorKind::kCorrupt, "", "a map has a key that a dict cannot have");
    }
    return marked ? Hook("make_tensordict")(dict) : nb::object(dict);
  }

  nb::object operator()(const pack::Nested& nested) {
    if (nested.jagged) return MakeJagged(nested);
    nb::list components;
    for (const pack::Array& component : nested.components) {
      components.append(exchange_.Wrap(component, Holder(component.bytes)));
    }
    return Hook("make_strided")(components);
  }

  nb::object operator()(const pack::Pickle& pickle) {
    if (decoding_.allow_pickle) return Hook("loads")(Holder(pickle.bytes).View(pickle.bytes));
    if (const std::optional<Value> inert = internal::InertValueOf(pickle)) {
      nb::object made = Hook("make_inert")(Describe(*inert, {}));
      if (!made.is_none()) return made;
    }
    throw Error(ErrorKind::kInvalidArgument, "",
                "the value holds a pickled " + pickle.TypeName() +
                    ", and loading a pickle can run any code; "
                    "pass allow_pickle=True if you trust the sender");
  }

 private:
  nb::object Hook(const char* name) const { return exchange_.hooks().attr(name); }

  nb::object MakeJagged(const pack::Nested& nested) {
    const internal::JaggedLayout layout = internal::LayOutJagged(nested);
    const nb::tuple made(Hook("empty_values")(nested.components[0].dtype, layout.shape));
    const Memory values = exchange_.BorrowBytes(made[1], "values", 0);
    {
      const nb::gil_scoped_release released;
      internal::JoinComponents(nested, layout, values.bytes, MakeJob(1));
    }
    nb::object& offsets = decoding_.offsets[layout.offsets];
    if (!offsets.is_valid()) offsets = Hook("Offsets")(layout.offsets);
    return offsets.attr("jagged")(made[0], layout.ragged_dim);
  }

  nb::object MakeKey(const pack::Item& item) {
    constexpr size_t kMostKeys = 64;
    if (const auto* const text = std::get_if<std::string_view>(&item.value)) {
      const auto known = decoding_.keys.find(*text);
      if (known != decoding_.keys.end()) return known->second;
      nb::object key = Make(item);
      if (decoding_.keys.size() < kMostKeys) decoding_.keys.emplace(*text, key);
      return key;
    }
    const auto* const items = std::get_if<pack::List>(&item.value);
    if (items == nullptr) return Make(item);
    nb::list parts;
    for (const pack::Item& part : *items) parts.append(MakeKey(part));
    return nb::tuple(parts);
  }

  // Arrays come in the order of their frames, so the search starts from the last one found.
  const Memory& Holder(pack::Bytes bytes) {
    for (size_t tried = 0; tried < memories_.size() && !bytes.empty(); ++tried) {
      const std::span<std::byte> held = memories_[recent_].bytes;
      const uintptr_t offset =
          reinterpret_cast<uintptr_t>(bytes.data()) - reinterpret_cast<uintptr_t>(held.data());
      if (offset < held.size() && bytes.size() <= held.size() - offset) break;
      recent_ = (recent_ + 1) % memories_.size();
    }
    return memories_[recent_];
  }

  Exchange& exchange_;
  std::span<const Memory> memories_;
  Decoding& decoding_;
  size_t recent_ = 0;
};

std::vector<Memory> BorrowAll(Exchange& exchange, nb::handle objects, const char* role,
                              Anchors* anchors = nullptr) {
  std::vector<Memory> memories;
  for (const nb::handle object : objects) {
    memories.push_back(exchange.BorrowBytes(object, role, memories.size(), anchors));
  }
  return memories;
}

std::vector<pack::Bytes> Spans(const std::vector<Memory>& memories) {
  std::vector<pack::Bytes> spans(memories.size());
  std::ranges::transform(memories, spans.begin(), &Memory::bytes);
  return spans;
}

std::span<std::byte> Writable(const Memory& memory, size_t index) {
  if (!memory.read_only) return memory.bytes;
  throw Error(ErrorKind::kInvalidArgument, "", "buffer " + std::to_string(index) + " is read-only");
}

nb::list Encode(Exchange& exchange, nb::handle value) {
  struct Encoded {
    Loans loans;
    pack::Message message;
  };
  auto* const encoded = new Encoded;
  const nb::capsule owner(encoded, [](void* it) noexcept { delete static_cast<Encoded*>(it); });
  encoded->loans.are_lasting = true;
  encoded->message = Encoder(exchange, encoded->loans).Encode(value);
  std::vector<pack::Bytes> frames;
  {
    const nb::gil_scoped_release released;
    frames = encoded->message.Frames(MakeJob(1));
  }
  const Memory memory{{}, encoded->loans.any_read_only, owner};
  nb::list result;
  result.append(nb::bytes(frames[0].data(), frames[0].size()));
  for (size_t i = 1; i < frames.size(); ++i) result.append(memory.View(frames[i]));
  return result;
}

nb::tuple EncodeBatch(Exchange& exchange, nb::handle values, nb::handle allocate, int threads) {
  Loans loans;
  Encoder encoder(exchange, loans);
  std::vector<pack::Message> messages;
  std::vector<int64_t> sizes;
  for (const nb::handle value : values) {
    About("value", sizes.size(),
          [&] { sizes.push_back(messages.emplace_back(encoder.Encode(value)).PackedSize()); });
  }
  const nb::object buffers = allocate(sizes);
  const std::vector<Memory> memories = BorrowAll(exchange, buffers, "buffer");
  std::vector<std::span<std::byte>> spans(memories.size());
  for (size_t i = 0; i < memories.size(); ++i) spans[i] = Writable(memories[i], i);
  {
    const nb::gil_scoped_release released;
    pack::PackBatch(messages, spans, MakeJob(threads));
  }
  return nb::make_tuple(buffers, sizes);
}

nb::object Decode(Exchange& exchange, nb::handle frames, bool allow_pickle, bool copy) {
  Anchors anchors(exchange);
  Decoding decoding{allow_pickle, copy};
  const std::vector<Memory> memories =
      BorrowAll(exchange, frames, "frame", copy ? nullptr : &anchors);
  return Decoder(exchange, memories, decoding).Make(pack::Decode(Spans(memories)));
}

nb::list DecodeBatch(Exchange& exchange, nb::handle buffers, bool allow_pickle, bool copy) {
  Anchors anchors(exchange);
  Decoding decoding{allow_pickle, copy};
  nb::list values;
  for (const nb::handle buffer : buffers) {
    const CollectorPause pause;
    const Memory memory =
        exchange.BorrowBytes(buffer, "buffer", values.size(), copy ? nullptr : &anchors);
    values.append(About("buffer", values.size(), [&] {
      return Decoder(exchange, {&memory, 1}, decoding).Make(pack::Unpack(memory.bytes));
    }));
  }
  return values;
}

int64_t PackedSize(Exchange& exchange, nb::handle items) {
  return pack::PackedSize(Spans(BorrowAll(exchange, items, "item")));
}

void PackFrames(Exchange& exchange, nb::handle buffer, nb::handle items) {
  const Memory target = exchange.BorrowBytes(buffer, "buffer", 0);
  const std::vector<Memory> frames = BorrowAll(exchange, items, "item");
  const nb::gil_scoped_release released;
  pack::PackFrames(Spans(frames), Writable(target, 0), MakeJob(1));
}

nb::list UnpackFrames(Exchange& exchange, nb::handle buffer) {
  Anchors anchors(exchange);
  const Memory memory = exchange.BorrowBytes(buffer, "buffer", 0, &anchors);
  nb::list frames;
  for (const pack::Bytes frame : pack::UnpackFrames(memory.bytes))
    frames.append(memory.View(frame));
  return frames;
}

}  // namespace

void BindPack(nb::module_& module) {
  nb::class_<Exchange>(module, "Packer")
      .def(nb::init<nb::object>(), "hooks"_a)
      .def("encode", Encode, "value"_a.none())
      .def("decode", Decode, "frames"_a, "allow_pickle"_a, "copy"_a)
      .def("encode_batch", EncodeBatch, "values"_a, "allocate"_a, "threads"_a)
      .def("decode_batch", DecodeBatch, "buffers"_a, "allow_pickle"_a, "copy"_a)
      .def("packed_size", PackedSize, "items"_a)
      .def("pack_frames", PackFrames, "buffer"_a, "items"_a)
      .def("unpack_frames", UnpackFrames, "buffer"_a);
}

}  // namespace tensorhaul::binding
