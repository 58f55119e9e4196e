"""Reads one rank's rows of a weight in bfloat16. It needs NumPy, but not torch.

Usage: python read_shard.py CHECKPOINT TENSOR
"""

import sys

import tensorhaul

checkpoint = tensorhaul.open(sys.argv[1], framework="numpy")
weight = checkpoint[sys.argv[2]]
shard = tensorhaul.Sharding(mesh=(4,), placements=[tensorhaul.Shard(0)], rank=1)
rows = weight.read(dtype="bf16", shard=shard)
print(f"rank 1 of 4 holds {len(rows)} of {weight.shape[0]} rows in {rows.dtype}")
