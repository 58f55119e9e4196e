#pragma once

#include "catalog/catalog.h"

// Each sets a catalog's `settings`, if the trainer has left any. The weights can be read without
// them, so a file that cannot be understood is an error only for who needs them.
namespace tensorhaul::formats {

// The params.json of Meta and Mistral.
void NoteParams(const io::Location& folder, Catalog& catalog);

// The plain values among Megatron's arguments, which lie in common.pt or in the catalog's own tree.
void NoteMegatronArguments(const io::Location& folder, Catalog& catalog);

}  // namespace tensorhaul::formats
