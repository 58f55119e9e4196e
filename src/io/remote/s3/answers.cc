#include "io/remote/s3/answers.h"

#include <algorithm>
#include <pugixml.hpp>

#include "base/fail.h"
#include "base/text.h"
#include "io/remote/http/url.h"

namespace tensorhaul::io {
namespace {

// A listing has its keys as a form has its values.
std::string DecodedKey(std::string key, bool is_encoded) {
  if (!is_encoded) return key;
  std::ranges::replace(key, '+', ' ');
  return PercentDecoded(key);
}

}  // namespace

std::optional<std::string> Listing::AddPage(std::string_view xml, const std::string& prefix,
                                            std::string_view name) {
  pugi::xml_document document;
  const bool is_xml = document.load_buffer(xml.data(), xml.size());
  const pugi::xml_node page = document.child("ListBucketResult");
  if (!is_xml || !page) Fail(ErrorKind::kIo, name, "the answer is no listing; check the endpoint");
  const bool is_encoded = std::string_view(page.child_value("EncodingType")) == "url";
  const auto rest_of = [&](const char* text) {
    const std::string key = DecodedKey(text, is_encoded);
    if (key.starts_with(prefix)) return key.substr(prefix.size());
    Fail(ErrorKind::kIo, name, "the listing has {}, which is not inside it", Quoted(key));
  };
  for (const pugi::xml_node file : page.children("Contents")) {
    const auto size = ParseCount(file.child_value("Size"));
    if (!size) Fail(ErrorKind::kIo, name, "the listing has a file without a size");
    files[rest_of(file.child_value("Key"))] = {*size, file.child_value("ETag")};
  }
  for (const pugi::xml_node folder : page.children("CommonPrefixes")) {
    const std::string rest = rest_of(folder.child_value("Prefix"));
    folders.insert(rest.substr(0, rest.find('/')));
  }
  if (!page.child("IsTruncated").text().as_bool()) return std::nullopt;
  return page.child_value("NextContinuationToken");
}

bool HasResult(const HttpResponse& answer) {
  pugi::xml_document document;
  return answer.ok() && document.load_buffer(answer.body.data(), answer.body.size()) &&
         std::string_view(document.document_element().name()).ends_with("Result");
}

std::string FieldOf(const HttpResponse& answer, const char* name) {
  pugi::xml_document document;
  document.load_buffer(answer.body.data(), answer.body.size());
  return document.document_element().child_value(name);
}

}  // namespace tensorhaul::io
