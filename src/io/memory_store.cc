#include "io/memory_store.h"

#include <algorithm>
#include <cerrno>
#include <map>
#include <mutex>

#include "base/fail.h"
#include "io/names_under.h"

namespace tensorhaul::io {
namespace {

using Files = std::map<std::string, std::shared_ptr<const std::string>>;

std::string AsFolder(const std::string& key) { return key.ends_with('/') ? key : key + '/'; }

struct State {
  // It is held while a writer's check calls back into the store.
  std::recursive_mutex mutex;
  Files files;
  std::map<std::string, Files> drafts;  // The finished files of each output, by its token.
  std::map<std::string, std::map<int64_t, std::string>> receipts;  // By token and rank.
  int64_t outputs_begun = 0;
};

class MemoryFile final : public OutputFile {
 public:
  MemoryFile(std::shared_ptr<State> state, std::string token, std::string key)
      : state_(std::move(state)), token_(std::move(token)), key_(std::move(key)) {}

  void Reserve(int64_t size) override {
    const std::scoped_lock lock(mutex_);
    bytes_.resize(std::max<size_t>(bytes_.size(), size));
  }

  void WriteAt(int64_t offset, std::span<const std::byte> bytes) override {
    Reserve(offset + std::ssize(bytes));
    const std::scoped_lock lock(mutex_);
    std::ranges::copy(bytes, reinterpret_cast<std::byte*>(bytes_.data()) + offset);
  }

  void Finish() override {
    const std::scoped_lock lock(state_->mutex);
    const auto draft = state_->drafts.find(token_);
    if (draft == state_->drafts.end()) FailSystem(key_, "write", ENOENT);
    draft->second[key_] = std::make_shared<const std::string>(std::move(bytes_));
  }

 private:
  std::shared_ptr<State> state_;
  std::string token_;
  std::string key_;
  std::mutex mutex_;
  std::string bytes_;
};

class MemoryOutput final : public Output {
 public:
  MemoryOutput(std::shared_ptr<State> state, std::string key, Kind kind, std::string token,
               bool is_owner)
      : state_(std::move(state)),
        prefix_(kind == Kind::kFolder ? AsFolder(key) : std::move(key)),
        token_(std::move(token)),
        is_owner_(is_owner) {}
  MemoryOutput(const MemoryOutput&) = delete;
  MemoryOutput& operator=(const MemoryOutput&) = delete;
  ~MemoryOutput() override {
    const std::scoped_lock lock(state_->mutex);
    if (!is_owner_) return;
    state_->drafts.erase(token_);
    state_->receipts.erase(token_);
  }

  std::string token() const override { return token_; }
  void RequireSpace(int64_t /*bytes*/) const override {}

  std::unique_ptr<OutputFile> Create(std::string_view name) override {
    return std::make_unique<MemoryFile>(state_, token_, prefix_ + std::string(name));
  }

  std::unique_ptr<OutputFile> Share(std::string_view name) override {
    Fail(ErrorKind::kUnsupported, prefix_ + std::string(name), "a file in memory has one writer");
  }

  void LeaveReceipt(int64_t rank, std::string_view text) override {
    const std::scoped_lock lock(state_->mutex);
    state_->receipts[token_][rank] = text;
  }

  std::optional<std::string> FindReceipt(int64_t rank) const override {
    const std::scoped_lock lock(state_->mutex);
    const auto& receipts = state_->receipts[token_];
    return receipts.contains(rank) ? std::optional(receipts.at(rank)) : std::nullopt;
  }

  std::vector<std::string> Entries() const override {
    const std::scoped_lock lock(state_->mutex);
    return NamesUnder(state_->drafts.at(token_), prefix_);
  }

  void Publish(const ReplaceRules& rules) override {
    const std::scoped_lock lock(state_->mutex);
    const EntryNames outdated = rules.check ? rules.check() : EntryNames();
    if (!rules.replaces_file && state_->files.contains(prefix_)) {
      Fail(ErrorKind::kExists, prefix_, "already exists");
    }
    for (const std::string& name : outdated) state_->files.erase(prefix_ + name);
    for (auto& [key, bytes] : state_->drafts.at(token_)) state_->files[key] = std::move(bytes);
  }

 private:
  std::shared_ptr<State> state_;
  std::string prefix_;  // Of the keys of its files.
  std::string token_;
  bool is_owner_;
};

class MemoryStore final : public Store {
 public:
  EntryKind Examine(const std::string& key) const override {
    const std::scoped_lock lock(state_->mutex);
    if (state_->files.contains(key)) return EntryKind::kFile;
    const auto next = state_->files.lower_bound(AsFolder(key));
    return next != state_->files.end() && next->first.starts_with(AsFolder(key))
               ? EntryKind::kFolder
               : EntryKind::kAbsent;
  }

  std::vector<std::string> List(const std::string& key) const override {
    const std::scoped_lock lock(state_->mutex);
    std::vector<std::string> names = NamesUnder(state_->files, AsFolder(key));
    if (names.empty()) FailSystem(key, "list the folder", ENOENT);
    return names;
  }

  SourcePtr Open(const std::string& key) const override {
    const std::scoped_lock lock(state_->mutex);
    const auto file = state_->files.find(key);
    if (file == state_->files.end()) FailSystem(key, "open", ENOENT);
    return WrapMemory(AsBytes(*file->second), key, file->second);
  }

  void ReadOneVersion(const std::string& /*folder*/,
                      const std::function<void(const Store&)>& read) const override {
    // The reader may use many threads, so it gets a snapshot, and no lock is held meanwhile.
    const auto snapshot = std::make_shared<MemoryStore>();
    {
      const std::scoped_lock lock(state_->mutex);
      snapshot->state_->files = state_->files;
    }
    read(*snapshot);
  }

  std::unique_ptr<Output> Begin(const std::string& key, Output::Kind kind) const override {
    const std::scoped_lock lock(state_->mutex);
    const std::string token = std::to_string(state_->outputs_begun++);
    state_->drafts.try_emplace(token);
    return std::make_unique<MemoryOutput>(state_, key, kind, token, true);
  }

  std::unique_ptr<Output> Join(const std::string& key, Output::Kind kind,
                               const std::string& token) const override {
    const std::scoped_lock lock(state_->mutex);
    if (!state_->drafts.contains(token)) return nullptr;
    return std::make_unique<MemoryOutput>(state_, key, kind, token, false);
  }

 private:
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace

std::shared_ptr<const Store> MakeMemoryStore() { return std::make_shared<MemoryStore>(); }

}  // namespace tensorhaul::io
