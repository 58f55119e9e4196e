#include <numeric>

#include "api/collective/roles.h"
#include "api/collective/route_messages.h"
#include "base/thresholds.h"

namespace tensorhaul::api {
namespace {

using internal::RankSave;

// The output is planned as for one process, from tensors that have only names and shapes.
WritePlan PlanWhole(const Roster& roster, const RankSave::Input& input, const Destination& target) {
  std::vector<GivenTensors::Placed> tensors;
  for (const Roster::Entry& entry : roster.entries()) {
    tensors.push_back({{entry.name, entry.dtype, entry.shape}, entry.dtype});
  }
  return PlanSave(target, Value::Dict(), std::move(tensors), input.options, input.model);
}

class SafetensorsCoordinator final : public Coordinator {
 public:
  SafetensorsCoordinator(const Roster& roster, const RankSave::Input& input,
                         const Destination& target, bool shares_files)
      : roster_(roster), plan_(PlanWhole(roster, input, target)), shares_files_(shares_files) {
    plan_.result.bytes = std::reduce(plan_.files.sizes.begin(), plan_.files.sizes.end());
    for (size_t f = 0; f < plan_.files.sizes.size(); ++f) {
      FileLayout file = plan_.files.lay_out(f);
      const bool holds_weights =
          !file.slots.empty() && file.slots[0].tensor < roster.entries().size();
      (holds_weights ? weights_ : others_).push_back(std::move(file));
    }
  }

  WriteResult planned() const override { return plan_.result; }

  void Assign(std::span<MessageWriter> orders) override {
    std::vector<WeightFile> files;
    Dims sizes;
    for (const FileLayout& file : weights_) {
      files.push_back({file.name, file.size, file.framing({})});
      sizes.push_back(file.size);
    }
    const Dims owners = ChooseOwners(sizes, std::ssize(orders));
    WriteFileList(orders, shares_files_, files, owners);
    plan::SlabRouter router(std::ssize(orders), CurrentThresholds().round_bytes);
    for (int64_t f = 0; f < std::ssize(weights_); ++f) {
      const auto sole_writer = shares_files_ ? std::nullopt : std::optional(owners[f]);
      for (const FileLayout::Slot& slot : weights_[f].slots) {
        const Roster::Entry& entry = roster_.entries()[slot.tensor];
        for (const plan::Route& route :
             router.Add(f, slot.offset, entry.dtype, entry.shape, entry.pieces, sole_writer)) {
          WriteRoute(orders, route);
        }
      }
    }
  }

  void Complete(std::span<const std::string> /*receipts*/, io::Output& output,
                const JobOptions& job) override {
    exec::WriteLayout(std::move(others_), plan_.producers, output, false, job);
  }

  void CheckTarget() const override {
    if (plan_.check_target) plan_.check_target();
  }

 private:
  const Roster& roster_;
  WritePlan plan_;
  bool shares_files_;
  Layout weights_;
  Layout others_;  // The index, the config and the side files.
};

}  // namespace

std::unique_ptr<Coordinator> MakeSafetensorsCoordinator(const Roster& roster,
                                                        const RankSave::Input& input,
                                                        const Destination& target,
                                                        bool shares_files) {
  return std::make_unique<SafetensorsCoordinator>(roster, input, target, shares_files);
}

}  // namespace tensorhaul::api
