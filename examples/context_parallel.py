"""Trains on one long sequence, of which each process holds a stretch.

torchrun --standalone --nproc-per-node 2 examples/context_parallel.py [--cpu]
"""

import argparse
import os

import recurc
import torch
import torch.distributed as dist

WIDTH = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="use gloo, even if there are GPUs")
    parser.add_argument("--tokens", type=int, default=256, help="on each rank")
    given = parser.parse_args()
    on_gpu = torch.cuda.is_available() and not given.cpu
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")

    torch.manual_seed(0)
    layer = recurc.nn.GatedDeltaNet2(WIDTH, head_dim=32, num_heads=2, device=device)
    # Each rank's gradients are its share, and this averages them.
    model = torch.nn.parallel.DistributedDataParallel(layer)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    parallel = recurc.ContextParallel(given.tokens)

    start = dist.get_rank() * given.tokens
    time = torch.arange(start, start + given.tokens + 1, device=device)
    waves = torch.sin(time[None, :, None] * torch.linspace(0.01, 1, WIDTH, device=device))
    for index in range(20):
        predicted, _ = model(waves[:, :-1], parallel=parallel)
        loss = torch.nn.functional.mse_loss(predicted, waves[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        dist.all_reduce(total := loss.detach())
        if dist.get_rank() == 0:
            print(f"step {index}: loss {total / dist.get_world_size():.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
