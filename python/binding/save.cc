#include <nanobind/stl/unique_ptr.h>

#include <algorithm>
#include <atomic>
#include <future>

#include "held.h"
#include "tensorhaul/internal/rank_save.h"

namespace tensorhaul::binding {
namespace {

using internal::RankSave;
using Input = RankSave::Input;

std::optional<Format> OptionalFormat(const std::optional<std::string>& name) {
  return name ? std::optional(ParseFormat(*name)) : std::nullopt;
}

std::vector<nb::bytes> EachAsBytes(const std::vector<std::string>& texts) {
  std::vector<nb::bytes> all;
  all.reserve(texts.size());
  for (const std::string& text : texts) all.push_back(AsBytes(text));
  return all;
}

// A save on a thread of its own, which takes the GIL only to fetch from a device or to exchange.
class Background {
 public:
  template <typename Work>
  Background(Work work, std::optional<int> threads, bool cancelled) : cancelled_(cancelled) {
    const JobOptions job{.threads = threads.value_or(0),
                         .progress = [this](const Progress&) { return !cancelled_; }};
    result_ = std::async(std::launch::async, std::move(work), job);
  }
  Background(const Background&) = delete;
  Background& operator=(const Background&) = delete;
  ~Background() {
    if (!result_.valid()) return;
    Cancel();
    const nb::gil_scoped_release released;
    result_.wait();
  }

  void Cancel() { cancelled_ = true; }
  // Only the first call gives the result, or throws.
  WriteResult Wait() { return result_.valid() ? result_.get() : WriteResult(); }

 private:
  std::atomic<bool> cancelled_;
  std::future<WriteResult> result_;
};

WriteResult SaveAlone(const Input& input, const JobOptions& job) {
  SaveOptions options = input.options;
  options.job = job;
  return internal::SaveModel(input.tree, input.views, input.destination, options, input.model);
}

void InitInput(Input* self, nb::handle described, std::vector<std::pair<std::string, View>> views,
               const std::vector<const Held*>& held, const Path& path, const SaveOptions& options,
               const std::map<std::string, nb::bytes>& files, std::string stem) {
  Input input{ValueOf(described), std::move(views), {}, path, options, {.stem = std::move(stem)}};
  for (const Held* one : held) input.held.push_back(one->tensor);
  for (const auto& [name, bytes] : files) input.model.texts[name] = AsText(bytes);
  new (self) Input(std::move(input));
}

// Python's exceptions keep their frames, so the save must be one that can be ended by hand.
struct OpenSave {
  std::unique_ptr<RankSave> save;
};

internal::Exchange ExchangeBy(nb::handle call) {
  return
      [call](std::span<const internal::Parcel> sent, std::span<const internal::Parcel> received) {
        const nb::gil_scoped_acquire gil;
        const auto lend = [](std::span<const internal::Parcel> parcels) {
          nb::list lent;
          for (const auto& [rank, bytes] : parcels) lent.append(nb::make_tuple(rank, Lend(bytes)));
          return lent;
        };
        call(lend(sent), lend(received));
      };
}

void BindRankSave(nb::module_& module) {
  nb::class_<OpenSave>(module, "RankSave")
      .def(
          "__init__",
          [](OpenSave* self, Input input, int64_t rank, int64_t ranks, std::optional<int> threads) {
            input.rank = rank;
            input.ranks = ranks;
            input.options.job = MakeJob(threads);
            new (self)
                OpenSave{WithoutGil([&] { return std::make_unique<RankSave>(std::move(input)); })};
          },
          "input"_a, "rank"_a, "ranks"_a, "threads"_a.none())
      .def("manifest", [](const OpenSave& self) { return AsBytes(self.save->Manifest()); })
      .def("add_manifest",
           [](OpenSave& self, const nb::bytes& manifest) {
             self.save->AddManifest(AsText(manifest));
           })
      .def("questions",
           [](OpenSave& self) {
             return EachAsBytes(WithoutGil([&] { return self.save->Questions(); }));
           })
      .def("answer",
           [](const OpenSave& self, const nb::bytes& question) {
             const std::string_view text = AsText(question);
             return AsBytes(WithoutGil([&] { return self.save->Answer(text); }));
           })
      .def("orders",
           [](OpenSave& self, const std::vector<nb::bytes>& answers) {
             std::vector<std::string> texts(answers.size());
             std::ranges::transform(answers, texts.begin(), AsText);
             return EachAsBytes(WithoutGil([&] { return self.save->Orders(texts); }));
           })
      .def("accept",
           [](OpenSave& self, const nb::bytes& order) { self.save->Accept(AsText(order)); })
      .def("held_in_use", [](const OpenSave& self) { return self.save->HeldInUse(); })
      .def(
          "start",
          [](OpenSave& self, nb::handle exchange, std::optional<int> threads, bool cancelled) {
            const auto run = [save = self.save.get(), exchange = ExchangeBy(exchange)](
                                 const JobOptions& job) { return save->Run(exchange, job); };
            return std::make_unique<Background>(run, threads, cancelled);
          },
          "exchange"_a, "threads"_a.none(), "cancelled"_a, nb::keep_alive<0, 1>(),
          nb::keep_alive<0, 2>())
      .def("close", [](OpenSave& self) { self.save.reset(); }, Released());
}

}  // namespace

void BindSave(nb::module_& module) {
  nb::class_<SaveOptions>(module, "SaveOptions")
      .def(
          "__init__",
          [](SaveOptions* self, Format format, std::map<std::string, std::string> metadata,
             int64_t max_shard_size, const std::optional<std::string>& dtype,
             const std::optional<Path>& config_from) {
            new (self) SaveOptions{format, std::move(metadata),  max_shard_size,
                                   {},     OptionalDType(dtype), config_from.value_or("")};
          },
          "format"_a, "metadata"_a, "max_shard_size"_a, "dtype"_a.none(), "config_from"_a.none());
  module.def(
      "format_to_save",
      [](const Path& path, const std::optional<std::string>& format) {
        return FormatToSave(path, {OptionalFormat(format)});
      },
      "path"_a, "format"_a.none(), Released());

  module.def("is_model_folder", internal::IsModelFolder, "path"_a, "format"_a);

  nb::class_<Background>(module, "Background")
      .def("cancel", &Background::Cancel)
      .def("wait", &Background::Wait, Released());

  nb::class_<Input>(module, "SaveInput")
      .def("__init__", InitInput, "tree"_a.none(), "views"_a, "held"_a, "path"_a, "options"_a,
           "files"_a, "stem"_a)
      .def(
          "save",
          [](const Input& self, std::optional<int> threads) {
            return SaveAlone(self, MakeJob(threads));
          },
          "threads"_a.none(), Released())
      .def(
          "start",
          [](const Input& self, std::optional<int> threads) {
            const auto run = [&self](const JobOptions& job) { return SaveAlone(self, job); };
            return std::make_unique<Background>(run, threads, false);
          },
          "threads"_a.none(), nb::keep_alive<0, 1>());
  BindRankSave(module);
}

}  // namespace tensorhaul::binding
