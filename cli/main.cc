// The command line's grammar.
#include <CLI/CLI.hpp>
#include <cstdio>

#include "commands.h"
#include "misuse.h"
#include "tensorhaul/error.h"
#include "tensorhaul/version.h"
#include "terminal.h"

namespace tensorhaul::cli {
namespace {

constexpr int kExitError = 2;

// An option whose text a library function parses.
void AddParsed(CLI::App& command, const std::string& name, const std::string& type,
               const std::string& help, const std::function<void(const std::string&)>& parse) {
  command.add_option_function<std::string>(name, parse, help)->type_name(type);
}

void AddRepeated(CLI::App& command, const std::string& name, const std::string& type,
                 const std::string& help, std::vector<std::string>& values) {
  // Taken one by one, since CLI11 would split a list's values that look like "[a,b]".
  command
      .add_option_function<std::string>(
          name, [&values](const std::string& value) { values.push_back(value); }, help)
      ->type_name(type)
      ->trigger_on_parse();
}

std::array<int64_t, 2> ParseBlockSize(const std::string& text) {
  const size_t split = text.find_first_of("xX,");
  std::array<int64_t, 2> block{};
  if (!CLI::detail::lexical_cast(text.substr(0, split), block[0]) ||
      !CLI::detail::lexical_cast(text.substr(split == std::string::npos ? 0 : split + 1),
                                 block[1])) {
    throw CLI::ValidationError("--block-size", "write it like 128 or 64x128");
  }
  return block;
}

// An unset variable of a script must not pass for no adapter.
std::string AdapterPath(const std::string& text) {
  if (text.empty()) throw CLI::ValidationError("--merge-lora", "the path is empty");
  return text;
}

void AddSourceOptions(CLI::App& command, SourceOptions& source) {
  command
      .add_option("--weights", source.weights,
                  "The file, index or glob to read in a folder that holds several")
      ->type_name("NAME");
  command.add_option("--variant", source.variant, "The variant to read, such as fp16")
      ->type_name("NAME");
  AddParsed(command, "--block-size", "RxC", "The FP8 block, where the config has none (128x128)",
            [&](const std::string& text) { source.block_size = ParseBlockSize(text); });
}

void AddJobOptions(CLI::App& command, JobOptions& job) {
  AddParsed(command, "--max-memory", "SIZE", "The working memory to stay within (256MB)",
            [&](const std::string& text) { job.max_memory = ParseSize(text); });
  command.add_option("--threads", job.threads, "The threads to use (the CPUs, up to 16)")
      ->type_name("N");
}

void AddFilters(CLI::App& command, ConvertOptions& options) {
  AddRepeated(command, "--include", "GLOB", "Keep only the tensors that match; repeatable",
              options.include);
  AddRepeated(command, "--exclude", "GLOB", "Drop the tensors that match; repeatable",
              options.exclude);
}

void AddConvertOptions(CLI::App& command, Arguments& arguments) {
  ConvertOptions& options = arguments.options;
  command.add_option("SRC", arguments.source, "A checkpoint file or folder")->required();
  command.add_option("DST", arguments.destination, "A .safetensors or .pt file, or a folder")
      ->required();
  AddParsed(command, "--to", "FORMAT", "safetensors, torch or dcp (by DST's name)",
            [&](const std::string& text) { options.format = ParseFormat(text); });
  command.add_option("--select", options.select, "Keep only this subtree, such as model")
      ->type_name("SUBTREE");
  AddParsed(command, "--config-from", "DIR", "Take config.json and the tokenizer from this model",
            [&](const std::string& text) { options.config_from = text; });
  command
      .add_option("--layout", options.layout,
                  "megatron, torchtitan, meta, mistral, a .json table or none (recognised)")
      ->type_name("LAYOUT");
  AddParsed(command, "--merge-lora", "DIR", "Merge this PEFT adapter into the weights",
            [&](const std::string& text) { options.merge_lora = AdapterPath(text); });
  command.add_flag("--dequantize{auto}")
      ->description("Dequantize to DTYPE, else the config's dtype, else bf16")
      ->each([&](const std::string& text) {
        options.dequantize = true;
        if (text != "auto") options.dequantize_dtype = ParseDType(text);
      });
  AddParsed(command, "--dtype", "DTYPE", "Dequantize, and cast every floating tensor",
            [&](const std::string& text) { options.dtype = ParseDType(text); });
  AddParsed(command, "--quantize", "fp8", "Write the matrices as FP8 in blocks of 128x128",
            [&](const std::string& text) { options.quantize = ParseQuantization(text); });
  AddRepeated(command, "--keep", "GLOB", "Do not quantize the tensors that match; repeatable",
              options.keep);
  command.add_flag_callback(
      "--no-default-keep", [&] { options.default_keep = false; },
      "Quantize embeddings, norms, routers and the output head too");
  AddFilters(command, options);
  AddRepeated(command, "--rename", "OLD=NEW", "Rename, as in 'model.*=net.*'; repeatable",
              options.rename);
  AddParsed(command, "--experts", "LAYOUT", "Store experts fused, or split into one tensor each",
            [&](const std::string& text) { options.experts = ParseExpertLayout(text); });
  AddParsed(command, "--max-shard-size", "SIZE", "The most in one file of a folder (5GB)",
            [&](const std::string& text) { options.max_shard_size = ParseSize(text); });
  command.add_flag("--force", options.force, "Replace an existing checkpoint");
  AddJobOptions(command, options.job);
  AddSourceOptions(command, options.source);
}

void AddShardOptions(CLI::App& command, Arguments& arguments) {
  command.add_option("--mesh", arguments.mesh, "The ranks, such as dp=2,tp=4")
      ->type_name("MESH")
      ->required();
  command.add_option("--plan", arguments.plan, "A JSON file that maps patterns to placements")
      ->type_name("FILE")
      ->required();
  AddConvertOptions(command, arguments);
  command.get_option("DST")->description("A folder");
}

void AddInspectOptions(CLI::App& command, Arguments& arguments) {
  command.add_option("SRC", arguments.source, "A checkpoint file or folder")->required();
  command.add_flag("--stats", arguments.stats,
                   "Read the values: range, RMS, NaN, and layers that stand out");
  command.add_option("--select", arguments.options.select, "Show only this subtree, such as model")
      ->type_name("SUBTREE");
  AddFilters(command, arguments.options);
  command.add_flag("--all", arguments.all, "Fold no list");
  command.add_flag("--json", arguments.json, "Print JSON, with every tensor");
  AddJobOptions(command, arguments.options.job);
  AddSourceOptions(command, arguments.options.source);
}

// The options of side A also go without their suffix.
void AddSideOptions(CLI::App& command, const std::string& side, DiffSide& options) {
  const std::string suffix = side == "A" ? "-a" : "-b";
  const auto names = [&](const std::string& name) {
    return name + suffix + (side == "A" ? "," + name : "");
  };
  command.add_option("--select" + suffix, options.select, "Keep only this subtree of " + side)
      ->type_name("SUBTREE");
  command
      .add_option(names("--layout"), options.layout,
                  "The layout of " + side + ", as for convert (recognised)")
      ->type_name("LAYOUT");
  AddRepeated(command, names("--rename"), "OLD=NEW", "Rename in " + side + "; repeatable",
              options.rename);
}

void AddDiffOptions(CLI::App& command, Arguments& arguments) {
  command.add_option("A", arguments.source, "A checkpoint file or folder")->required();
  command.add_option("B", arguments.destination, "Another, in any format")->required();
  command.add_option("--atol", arguments.atol, "The absolute error to allow (0)")->type_name("X");
  command.add_option("--rtol", arguments.rtol, "The error to allow, relative to B (0)")
      ->type_name("X");
  command
      .add_option("--select", arguments.options.select,
                  "Keep this subtree where that makes the names agree")
      ->type_name("SUBTREE");
  AddSideOptions(command, "A", arguments.a);
  AddSideOptions(command, "B", arguments.b);
  AddFilters(command, arguments.options);
  AddParsed(command, "--merge-lora", "DIR", "Merge this PEFT adapter into A first",
            [&](const std::string& text) { arguments.options.merge_lora = AdapterPath(text); });
  command.add_flag("--all", arguments.all, "Fold no list");
  command.add_flag("--json", arguments.json, "Print JSON");
  AddJobOptions(command, arguments.options.job);
  AddSourceOptions(command, arguments.options.source);
}

void AddVerifyOptions(CLI::App& command, Arguments& arguments) {
  command.add_option("SRC", arguments.source, "A checkpoint file or folder")->required();
  command.add_flag("--strict", arguments.strict,
                   "Also fail on infinities, a misfit with the config, and unchecked weight files");
  command.add_flag("--json", arguments.json, "Print JSON");
  AddJobOptions(command, arguments.options.job);
  AddSourceOptions(command, arguments.options.source);
}

// Shows how a flag takes a value, in place of CLI11's "--dequantize{auto}".
class Formatter : public CLI::Formatter {
  std::string make_option_name(const CLI::Option* option, bool is_positional) const override {
    return option->get_name() == "--dequantize"
               ? "--dequantize[=DTYPE]"
               : CLI::Formatter::make_option_name(option, is_positional);
  }
};

int Run(int argc, char** argv) {
  CLI::App app("Inspect, convert, dequantize, shard and check model checkpoints.", "tensorhaul");
  app.set_version_flag("--version", "tensorhaul " + std::string(Version()));
  app.require_subcommand(0, 1);
  app.formatter(std::make_shared<Formatter>());
  app.failure_message(DescribeMisuse);
  app.footer(
      "Examples:\n"
      "  tensorhaul inspect Qwen3-8B-FP8\n"
      "  tensorhaul convert Qwen3-8B-FP8 Qwen3-8B-BF16 --dequantize\n"
      "  tensorhaul convert --help\n\n"
      "The exit status is 0 when done, 1 if diff or verify found something, and 2 on an error.");
  Arguments arguments;
  int status = kExitError;
  const auto add_command = [&](const char* name, const char* help, const std::string& examples,
                               int (*run)(const Arguments&)) -> CLI::App& {
    return *app.add_subcommand(name, help)
                ->footer("Examples:\n" + examples)
                ->callback([&arguments, &status, run] { status = run(arguments); });
  };

  AddInspectOptions(add_command("inspect", "Describe a checkpoint",
                                "  tensorhaul inspect DeepSeek-V3\n"
                                "  tensorhaul inspect step-1000 --stats --select model\n"
                                "  tensorhaul inspect model.safetensors --json",
                                RunInspect),
                    arguments);

  AddConvertOptions(
      add_command(
          "convert", "Write a checkpoint anew, in bounded memory",
          "  tensorhaul convert Qwen3-8B-FP8 Qwen3-8B-BF16 --dequantize\n"
          "  tensorhaul convert step-1000 hf --select model --dtype bf16 --config-from base\n"
          "  tensorhaul convert Qwen3-8B merged --merge-lora adapter\n"
          "  tensorhaul convert model model-fp8 --quantize fp8 --keep '*.layers.0.*'\n"
          "  tensorhaul convert run.pt run-dcp --to dcp --rename 'module.*=*'\n"
          "  tensorhaul convert model norms.safetensors --include '*norm.weight' --dtype f32",
          RunConvert),
      arguments);

  AddShardOptions(add_command("shard", "Write one safetensors file for each rank",
                              "  echo '{\"*.q_proj.weight\": {\"tp\": \"Shard(0)\"}}' > plan.json\n"
                              "  tensorhaul shard model model-tp4 --mesh tp=4 --plan plan.json",
                              RunShard),
                  arguments);
  AddDiffOptions(add_command("diff", "Compare the tensors of two checkpoints",
                             "  tensorhaul diff step-2000 step-1000\n"
                             "  tensorhaul diff step-1000 exported --select model\n"
                             "  tensorhaul diff model-fp8 model-bf16 --atol 0.01 --rtol 0.05",
                             RunDiff),
                 arguments);
  AddVerifyOptions(add_command("verify", "Check structure and checksums, and look for NaN",
                               "  tensorhaul verify step-1000", RunVerify),
                   arguments);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kExitError;
  }
  if (app.get_subcommands().empty()) std::fputs(app.help().c_str(), stderr);
  return status;
}

}  // namespace
}  // namespace tensorhaul::cli

int main(int argc, char** argv) {
  tensorhaul::cli::IgnoreWriteSignals();
  try {
    return tensorhaul::cli::Run(argc, argv);
  } catch (const std::bad_alloc&) {
    std::fputs("tensorhaul: error: out of memory\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "tensorhaul: error: %s\n", error.what());
  }
  tensorhaul::cli::RaisePendingSignal();
  return tensorhaul::cli::kExitError;
}
