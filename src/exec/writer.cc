#include "exec/writer.h"

#include <algorithm>
#include <unordered_map>

#include "base/crc.h"
#include "base/fail.h"
#include "exec/reader.h"
#include "exec/task_loop.h"
#include "kernels/cast.h"
#include "plan/tiling.h"

namespace tensorhaul::exec {
namespace {

class TensorProducer final : public Producer {
 public:
  TensorProducer(views::LogicalTensor tensor, DType dtype, int64_t group)
      : tensor_(std::move(tensor)), dtype_(dtype), group_(group) {}

  std::vector<TensorSpec> specs() const override {
    return {{tensor_.name, dtype_, tensor_.declared_shape(),
             ElementCount(tensor_.shape) * ElementSize(dtype_), group_}};
  }

  const views::LogicalTensor& input() const override { return tensor_; }

  int64_t Divide(int64_t budget) override {
    slabs_.emplace(tensor_.shape, plan::GoodSlabBytes(tensor_, budget) / ElementSize(dtype_));
    return slabs_->count();
  }

  Box BoxOf(int64_t step) const override { return slabs_->At(step); }

  void Produce(int64_t step, TileBuffers& buffers, IntegrityCheck& integrity,
               const Emit& emit) override {
    const Box slab = BoxOf(step);
    std::byte* const buffer = buffers.slab.Get(ElementCount(slab.shape) * ElementSize(dtype_));
    const auto bytes = ReadBox(tensor_, slab, dtype_, buffer, buffers, integrity);
    // Decoding has no cast of its own that would count these.
    if (dtype_ == DType::kF16 && tensor_.role == views::LogicalTensor::Role::kDequantized) {
      integrity.overflows().Add(
          tensor_.name, dtype_,
          kernels::CountInfiniteHalves(bytes.data(), ElementCount(slab.shape)));
    }
    emit(0, slabs_->Start(slab) * ElementSize(dtype_), bytes);
  }

 private:
  views::LogicalTensor tensor_;
  DType dtype_;
  int64_t group_;
  std::optional<plan::Slabs> slabs_;
};

class LayoutWriter {
 public:
  LayoutWriter(const Layout& layout, const Producers& producers, bool check_records)
      : producers_(producers), integrity_(check_records) {
    for (size_t p = 0; p < producers.size(); ++p) {
      first_output_.push_back(outputs_.size());
      for (const auto& spec : producers[p]->specs()) outputs_.push_back({p, spec.size_bytes});
    }
    // A writer leaves out the tensors that it stores as aliases of others.
    std::vector<bool> announced(producers.size());
    for (const FileLayout& file : layout) {
      for (const auto& slot : file.slots) {
        const Output& output = outputs_[slot.tensor];
        tensor_bytes_ += output.size;
        if (!announced[output.producer]) integrity_.Expect(producers[output.producer]->input());
        announced[output.producer] = true;
      }
    }
  }

  int64_t tensor_bytes() const { return tensor_bytes_; }
  IntegrityCheck& integrity() { return integrity_; }

  void Write(const FileLayout& layout, io::OutputFile& file, Job& job) {
    file.Reserve(layout.size);
    std::vector<CrcAccumulator> crcs(layout.needs_crcs ? layout.slots.size() : 0);
    WriteSlots(layout, file, crcs, job);
    std::vector<uint32_t> values(crcs.size());
    std::ranges::transform(crcs, values.begin(), &CrcAccumulator::value);
    if (layout.framing) {
      for (const Framing& framing : layout.framing(values)) {
        file.WriteAt(framing.offset, io::AsBytes(framing.bytes));
      }
    }
    file.Finish();
  }

 private:
  struct Output {
    size_t producer;
    int64_t size;
  };

  void WriteSlots(const FileLayout& layout, io::OutputFile& file, std::vector<CrcAccumulator>& crcs,
                  Job& job) {
    std::unordered_multimap<size_t, size_t> slots_of_output;
    std::unordered_set<size_t> seen;
    std::vector<size_t> order;
    for (size_t s = 0; s < layout.slots.size(); ++s) {
      slots_of_output.emplace(layout.slots[s].tensor, s);
      const size_t producer = outputs_[layout.slots[s].tensor].producer;
      if (seen.insert(producer).second) order.push_back(producer);
    }
    const auto emit = [&](size_t producer, size_t output, int64_t offset,
                          std::span<const std::byte> bytes) {
      output += first_output_[producer];
      for (auto [slot, end] = slots_of_output.equal_range(output); slot != end; ++slot) {
        if (layout.needs_crcs) {
          crcs[slot->second].Add(bytes, outputs_[output].size - offset - std::ssize(bytes));
        }
        file.WriteAt(layout.slots[slot->second].offset + offset, bytes);
        job.AddProgress(std::ssize(bytes));
      }
    };
    RunProducers(producers_, order, job.slab_budget(), job, integrity_, emit);
  }

  const Producers& producers_;
  IntegrityCheck integrity_;
  std::vector<Output> outputs_;
  std::vector<size_t> first_output_;
  int64_t tensor_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Producer> ProduceTensor(views::LogicalTensor tensor, DType dtype, int64_t group) {
  return std::make_unique<TensorProducer>(std::move(tensor), dtype, group);
}

std::vector<TensorSpec> SpecsOf(const Producers& producers) {
  std::vector<TensorSpec> specs;
  for (const auto& producer : producers) {
    for (TensorSpec& spec : producer->specs()) specs.push_back(std::move(spec));
  }
  return specs;
}

void RunProducers(
    const Producers& producers, std::span<const size_t> chosen, int64_t budget, Job& job,
    IntegrityCheck& integrity,
    const std::function<void(size_t, size_t, int64_t, std::span<const std::byte>)>& emit) {
  Work work;
  for (const size_t p : chosen) {
    work.items.push_back({producers[p]->Divide(budget), producers[p]->input().size_bytes()});
  }
  work.add_extents = [&](size_t i, int64_t step, plan::Extents& extents) {
    const Producer& producer = *producers[chosen[i]];
    plan::AddExtents(extents, producer.input(), producer.BoxOf(step));
  };
  work.run = [&](size_t i, int64_t step, const StepContext& context) {
    const size_t p = chosen[i];
    producers[p]->Produce(step, context.buffers, integrity, std::bind_front(std::cref(emit), p));
    return int64_t{0};
  };
  RunWork(work, job);
}

void WriteLayout(const Layout& layout, const Producers& producers, io::Output& output,
                 bool check_records, const JobOptions& options) {
  LayoutWriter writer(layout, producers, check_records);
  Job job(options, writer.tensor_bytes());
  int64_t size = 0;
  for (const FileLayout& file : layout) size += file.size;
  output.RequireSpace(size);
  for (const FileLayout& file : layout) writer.Write(file, *output.Create(file.name), job);
  writer.integrity().Finish(job);
  job.Report();
}

}  // namespace tensorhaul::exec
