#include "exec/integrity_check.h"

#include <algorithm>

#include "base/fail.h"
#include "plan/tile_inputs.h"
#include "views/low_rank.h"

namespace tensorhaul::exec {
namespace {

uint32_t ReadCrc(const io::Source& source, const ChecksummedRange& record, Job& job,
                 TileBuffers& buffers) {
  const int64_t most = source.costs().is_remote ? int64_t{8} << 20 : int64_t{256} << 10;
  uint32_t crc = 0;
  for (int64_t done = 0; done < record.size; done += most) {
    job.Poll();
    const std::span piece(buffers.fetched.Get(std::min(most, record.size)),
                          std::min(most, record.size - done));
    source.ReadAt(record.offset + done, piece);
    crc = Crc32(piece, crc);
  }
  return crc;
}

}  // namespace

IntegrityCheck::RecordState* IntegrityCheck::Open(const Chunk& chunk, const std::string& tensor) {
  if (chunk.source->memory() == nullptr) sources_.insert(chunk.source.get());
  if (!check_records_ || !chunk.record) return nullptr;
  RecordState& state = states_[chunk.record.get()];
  state.source = chunk.source.get();
  if (state.tensor == nullptr) state.tensor = &tensor;
  return &state;
}

void IntegrityCheck::RequireChunk(const Chunk& chunk, const std::string& tensor) {
  if (RecordState* state = Open(chunk, tensor)) state->whole_chunk_bytes = chunk.record->size;
}

void IntegrityCheck::ExpectChunk(const Chunk& chunk, const std::string& tensor, int64_t bytes,
                                 int64_t width) {
  RecordState* const state = Open(chunk, tensor);
  if (state == nullptr) return;
  // Capped, since views with a stride of zero can be far larger than their record.
  const int64_t cap = 2 * chunk.record->size;
  state->wanted_bytes = std::min(cap, state->wanted_bytes + bytes);
  if (bytes == ElementCount(chunk.box.shape) * width) {
    state->whole_chunk_bytes = std::min(cap, state->whole_chunk_bytes + bytes);
  }
}

void IntegrityCheck::Expect(const plan::Plan& plan) {
  for (const plan::Copy& copy : plan) {
    if (copy.is_late) {
      has_late_copies_ = true;
      continue;
    }
    if (copy.sum != nullptr) {
      ExpectSum(copy);
      continue;
    }
    const int64_t elements = ElementCount(copy.shape);
    if (copy.chunk != nullptr) {
      const int64_t width = ElementSize(copy.dtype);
      ExpectChunk(*copy.chunk, *copy.name, elements * width, width);
      if (checks_begun_ && copy.offset == copy.chunk->offset) RequireChunk(*copy.chunk, *copy.name);
      continue;
    }
    int64_t& decoded = decoded_elements_[copy.quantized];
    const int64_t all = ElementCount(copy.quantized->shape);
    const bool completes = decoded < all && decoded + elements >= all;
    if (decoded > 0 && !completes) {
      decoded += elements;
      continue;
    }
    decoded += elements;
    for (const StoredTensor* input : copy.quantized->inputs()) {
      const int64_t width = ElementSize(input->dtype);
      for (const Chunk& chunk : input->chunks) {
        ExpectChunk(chunk.Known(), input->name,
                    completes ? ElementCount(chunk.box.shape) * width : 0, width);
      }
    }
  }
}

void IntegrityCheck::Expect(const views::LogicalTensor& whole, Job* job) {
  plan::PlanInPieces(whole, Box::Whole(whole.shape), whole.dtype, nullptr,
                     [&](const plan::Plan& plan) {
                       if (job != nullptr) job->Poll();
                       Expect(plan);
                       return true;
                     });
}

void IntegrityCheck::ExpectSum(const plan::Copy& copy) {
  const views::LowRankSum& sum = *copy.sum;
  plan::PlanInPieces(sum.base, plan::WeightBox(copy, Box::Whole(copy.shape)), sum.base.dtype,
                     nullptr, [&](const plan::Plan& plan) {
                       Expect(plan);
                       return true;
                     });
  if (!sums_.insert(&sum).second) return;
  for (const views::LogicalTensor* input : sum.adapter()) Expect(*input);
}

void IntegrityCheck::ExpectLate(const plan::Plan& placed) {
  const std::scoped_lock lock(mutex_);
  Expect(placed);
}

void IntegrityCheck::Require(const StoredTensor& tensor) {
  for (const Chunk& listed : tensor.chunks) RequireChunk(listed.Located(), tensor.name);
}

int64_t IntegrityCheck::file_bytes() const {
  int64_t bytes = 0;
  for (const io::Source* source : sources_) bytes += source->size();
  return bytes;
}

IntegrityCheck::Reads::Reads(IntegrityCheck& check, const Chunk& chunk) {
  if (!chunk.record) return;
  const ChecksummedRange& record = *chunk.record;
  std::unique_lock lock(check.mutex_, std::defer_lock);
  if (check.has_late_copies_) lock.lock();
  const auto state = check.states_.find(&record);
  if (state == check.states_.end() || state->second.wanted_bytes != record.size) return;
  crc_.emplace(state->second.crc);
  record_end_ = record.offset + record.size;
}

void IntegrityCheck::Reads::Add(int64_t offset, std::span<const std::byte> bytes) {
  const int64_t after = record_end_ - offset - std::ssize(bytes);
  if (crc_ && after >= 0) crc_->Add(bytes, after);
}

void IntegrityCheck::Finish(Job& job) {
  for (const io::Source* source : sources_) source->CheckUnchanged();
  std::vector<std::pair<const ChecksummedRange*, const RecordState*>> doubtful;
  for (const auto& [record, state] : states_) {
    const int64_t used = record->used_bytes > 0 ? record->used_bytes : record->size;
    const bool due = state.wanted_bytes >= record->size || 2 * state.whole_chunk_bytes >= used;
    const bool proven =
        state.crc.bytes_added() == record->size && state.crc.value() == record->crc32;
    if (due && !proven) doubtful.emplace_back(record, &state);
  }
  job.ParallelFor(std::ssize(doubtful), [&](int64_t i, TileBuffers& buffers) {
    const auto [record, state] = doubtful[i];
    const uint32_t crc = ReadCrc(*state->source, *record, job, buffers);
    if (crc != record->crc32) {
      Fail(ErrorKind::kCorrupt, state->source->name(),
           "tensor {} fails its checksum (CRC-32 {:08x}, recorded as {:08x}): the file is damaged",
           Quoted(*state->tensor), crc, record->crc32);
    }
  });
  for (const std::string& warning : overflows_.Warnings()) job.Warn(warning);
}

}  // namespace tensorhaul::exec
