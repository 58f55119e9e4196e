#include "io/remote/s3/bucket_output.h"

#include <unistd.h>

#include <random>
#include <thread>

#include "io/interruption.h"
#include "io/names_under.h"
#include "io/remote/s3/publication.h"
#include "io/remote/s3/streamed_file.h"

namespace tensorhaul::io {
namespace {

// Small files wait in memory, up to this much in all, and then take one request each.
constexpr int64_t kMostHeldBytes = int64_t{32} << 20;
constexpr std::string_view kInvitation = "invitation";
constexpr std::string_view kUploadNote = "upload-";
constexpr std::string_view kReceiptNote = "receipt-";

std::string NewOutputName() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}", random(), random(), random());
}

class BucketOutput final : public Output {
 public:
  BucketOutput(std::shared_ptr<const BucketStore> store, std::string key, Kind kind,
               const std::string& name, bool is_owner)
      : store_(std::move(store)),
        bucket_(*store_->bucket()),
        key_(std::move(key)),
        kind_(kind),
        is_owner_(is_owner),
        prefix_(kind == Kind::kFolder ? store_->PrefixOf(key_) : store_->PathOf(key_)),
        notes_(
            fmt::format("{}{}{}/", prefix_.substr(0, prefix_.rfind('/') + 1), kWorkPrefix, name)),
        owner_{bucket_, sender_, name, [this](int64_t size) { return Holds(size); },
               [this](const Upload& upload) { Announce(upload); }} {}
  BucketOutput(const BucketOutput&) = delete;
  BucketOutput& operator=(const BucketOutput&) = delete;
  ~BucketOutput() override {
    sender_.Stop();
    if (process_ == getpid()) CleanUpBriefly([&] { Discard(); });
  }

  bool IsInvited() const {
    const RemoteFile invitation = bucket_.FileAt(notes_ + std::string(kInvitation));
    const HttpResponse answer = Perform(invitation.get(""));
    if (!answer.ok() && answer.status != 404) throw invitation.explain(answer);
    return answer.ok();
  }

  std::string token() const override {
    if (!std::exchange(is_shared_, true)) LeaveNote(kInvitation, key_);
    return owner_.output;
  }

  void RequireSpace(int64_t /*bytes*/) const override {}

  std::unique_ptr<OutputFile> Create(std::string_view name) override {
    if (kind_ == Kind::kFolder) CheckStaysInside(name, key_);
    Upload& upload = uploads_[std::string(name)];
    upload.path = prefix_ + std::string(name);
    return MakeStreamedFile(owner_, upload);
  }

  std::unique_ptr<OutputFile> Share(std::string_view /*name*/) override {
    Fail(ErrorKind::kUnsupported, key_, "a file in a bucket has one writer");
  }

  void LeaveReceipt(int64_t rank, std::string_view text) override {
    LeaveNote(fmt::format("{}{}", kReceiptNote, rank), text);
  }

  // One listing finds the receipts of all ranks.
  std::optional<std::string> FindReceipt(int64_t rank) const override {
    const std::string name = fmt::format("{}{}", kReceiptNote, rank);
    if (!receipts_.contains(name)) ReadNewNotes(kReceiptNote, receipts_);
    if (const auto found = receipts_.find(name); found != receipts_.end()) return found->second;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    return std::nullopt;
  }

  std::vector<std::string> Entries() const override {
    TakeOverUploads();
    return NamesUnder(uploads_, "");
  }

  void Publish(const ReplaceRules& rules) override {
    TakeOverUploads();
    for (const auto& [name, upload] : uploads_) {
      if (!upload.is_finished) Fail(ErrorKind::kIo, key_, "no rank has finished {}", Quoted(name));
    }
    const ScopedPoll poll([&] {
      if (rules.poll) rules.poll();
    });
    Publication publication(*store_, key_, owner_.output, uploads_);
    kind_ == Kind::kFile ? publication.OfFile(rules) : publication.OfFolder(rules);
    store_->Forget();
  }

 private:
  bool Holds(int64_t size) {
    const bool holds = is_owner_ && held_bytes_ + size <= kMostHeldBytes;
    if (holds) held_bytes_ += size;
    return holds;
  }

  void Announce(const Upload& upload) const {
    if (!is_owner_) LeaveNote(std::string(kUploadNote) + Sha256InHex(upload.path), upload.Record());
  }

  void LeaveNote(std::string_view name, std::string_view text) const {
    bucket_.Send(RequestToPut(bucket_, notes_ + std::string(name), AsBytes(text)), "write it");
  }

  void ReadNewNotes(std::string_view kind, std::map<std::string, std::string>& texts) const {
    std::vector<std::string> names;
    std::vector<Call> calls;
    for (const auto& [rest, version] : bucket_.List(notes_ + std::string(kind), true).files) {
      const std::string name = std::string(kind) + rest;
      if (texts.contains(name)) continue;
      names.push_back(name);
      calls.push_back(bucket_.CallFor({.path = notes_ + name}));
    }
    Perform(calls);
    for (size_t i = 0; i < calls.size(); ++i) {
      if (!calls[i].response.ok())
        throw bucket_.Explain(calls[i].name, "read it", calls[i].response);
      texts[names[i]] = std::move(calls[i].response.body);
    }
  }

  // The other processes have finished or failed by now.
  void TakeOverUploads() const {
    if (!is_shared_ || has_taken_over_) return;
    std::map<std::string, std::string> records;
    ReadNewNotes(kUploadNote, records);
    for (const auto& [name, text] : records) {
      Upload upload = Upload::FromRecord(text, bucket_.root() + notes_ + name);
      if (!upload.path.starts_with(prefix_))
        Fail(ErrorKind::kCorrupt, key_, "a rank wrote outside it");
      const std::string own = upload.path.substr(prefix_.size());
      uploads_[own] = std::move(upload);
    }
    has_taken_over_ = true;
  }

  // Parts that are never completed would be billed for ever.
  void Discard() {
    CleanUpBriefly([&] { TakeOverUploads(); });
    // What a process has finished is the owner's, if that is still there.
    const bool is_orphan = !is_owner_ && !uploads_.empty() && !IsInvited();
    std::vector<Call> aborts;
    for (const auto& [name, upload] : uploads_) {
      if (upload.id.empty() || (upload.is_finished && !is_owner_ && !is_orphan)) continue;
      aborts.push_back(bucket_.CallFor(upload.RequestToAbort()));
    }
    Perform(aborts);
    if (!is_shared_ && !is_orphan) return;
    std::vector<std::string> notes;
    for (const auto& [name, version] : bucket_.List(notes_, true).files)
      notes.push_back(notes_ + name);
    bucket_.Remove(notes);
  }

  std::shared_ptr<const BucketStore> store_;
  const Bucket& bucket_;
  std::string key_;
  Kind kind_;
  bool is_owner_;
  pid_t process_ = getpid();
  std::string prefix_;  // Of the paths of its files.
  std::string notes_;   // The prefix under which processes write to the owner.
  int64_t held_bytes_ = 0;
  mutable bool is_shared_ = false;  // Only the owner's is ever set.
  mutable bool has_taken_over_ = false;
  mutable std::map<std::string, std::string> receipts_;
  mutable std::map<std::string, Upload> uploads_;  // By name.
  PartSender sender_;
  UploadOwner owner_;
};

}  // namespace

std::unique_ptr<Output> BeginBucketOutput(std::shared_ptr<const BucketStore> store,
                                          const std::string& key, Output::Kind kind) {
  return std::make_unique<BucketOutput>(std::move(store), key, kind, NewOutputName(), true);
}

std::unique_ptr<Output> JoinBucketOutput(std::shared_ptr<const BucketStore> store,
                                         const std::string& key, Output::Kind kind,
                                         const std::string& token) {
  auto output = std::make_unique<BucketOutput>(std::move(store), key, kind, token, false);
  return output->IsInvited() ? std::move(output) : nullptr;
}

}  // namespace tensorhaul::io
