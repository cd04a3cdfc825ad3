"""The README's example: all ranks together teach a tiny model the next letter of a sentence.

Usage: torchrun train_tiny.py MODEL_FILE
"""

import json
import os
import sys
from pathlib import Path

import torch
from torch import distributed, nn

STEPS = 100
TEXT = b"The keeper climbs the stairs at dusk, trims the wick, and writes the weather in the log. "

if torch.cuda.is_available():
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
else:
    device = torch.device("cpu")
distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, ranks = distributed.get_rank(), distributed.get_world_size()
print(f"Rank {rank} of {ranks} trains on {device}.", flush=True)

# Each row is four letters and the one that follows them. Each rank has its own share of the rows.
rows = torch.tensor(list(TEXT), device=device).unfold(0, 5, 1)[rank::ranks]
model = nn.Sequential(nn.Embedding(256, 16), nn.Flatten(), nn.Linear(4 * 16, 256)).to(device)
parallel = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for step in range(1, STEPS + 1):
    loss = nn.functional.cross_entropy(parallel(rows[:, :4]), rows[:, 4])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0:  # This line draws the curve in Airflow's Training tab.
        print(
            json.dumps({"airflow_trainer": 1, "step": step, "total": STEPS, "loss": loss.item()}), flush=True
        )

if rank == 0:
    (file := Path(sys.argv[1])).parent.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), file)
    print(f"Saved the model as {file}.")
distributed.destroy_process_group()
