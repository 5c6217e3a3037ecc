"""What trace() costs, beside torch's anomaly mode: python benchmarks/tracer.py"""

import contextlib
import gc
import statistics
import time
import warnings

import patterns
import psutil
import torch
from torch import nn

import gradclinic

ROUNDS = 15


class Residual(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        stride = width // inputs
        self.conv1, self.norm1 = nn.Conv2d(inputs, width, 3, stride, 1), nn.BatchNorm2d(width)
        self.conv2, self.norm2 = nn.Conv2d(width, width, 3, 1, 1), nn.BatchNorm2d(width)
        self.skip = nn.Identity() if stride == 1 else nn.Conv2d(inputs, width, 1, stride)

    def forward(self, x):
        y = self.norm2(self.conv2(self.norm1(self.conv1(x)).relu_()))
        y += self.skip(x)
        return y.relu_()


def resnet18():
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = nn.Conv2d(3, 64, 7, 2, 3), nn.BatchNorm2d(64), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]))


def mlp(inplace):
    return nn.Sequential(*(nn.ReLU(inplace) if n % 2 else nn.Linear(32, 32) for n in range(16)))


def training_step(model, shape, adam):
    x, optimizer = torch.randn(shape), torch.optim.Adam(model.parameters())

    def step():
        model.zero_grad()
        model(x).square().mean().backward()
        if adam:
            optimizer.step()

    return step


def ratios(step, repeats):
    """Each round times all three, so that a slow moment cancels out."""
    rounds = []
    for _ in range(ROUNDS):
        times = []
        for context in (contextlib.nullcontext, gradclinic.trace, torch.autograd.detect_anomaly):
            start = time.process_time()
            with context():
                for _ in range(repeats):
                    step()
            times.append(time.process_time() - start)
        rounds.append((times[1] / times[0], times[2] / times[0]))
    return map(statistics.median, zip(*rounds))


def memory_over_steps(step):
    sizes = {}
    with gradclinic.trace():
        for number in range(1, 1001):
            step()
            if number in (100, 1000):
                gc.collect()
                sizes[number] = psutil.Process().memory_info().rss / 1e6
    return sizes[1000] - sizes[100]


def main():
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Anomaly Detection")
    workloads = {
        "MLP, 8 layers of 32": (training_step(mlp(False), (8, 32), adam=False), 30),
        "the same, with Adam": (training_step(mlp(False), (8, 32), adam=True), 15),
        "the same, in-place ReLUs, no Adam": (training_step(mlp(True), (8, 32), adam=False), 30),
        "ResNet-18, 4 images of 64 px": (training_step(resnet18(), (4, 3, 64, 64), False), 2),
    }
    workloads |= {name: (step, 5) for name, step in patterns.PATTERNS.items()}
    print("| Step | `trace()` | `detect_anomaly()` |\n|---|---|---|")
    for name, (step, repeats) in workloads.items():
        print("| {} | {:.2f} | {:.2f} |".format(name, *ratios(step, repeats)))
    growth = memory_over_steps(workloads["the same, with Adam"][0])
    print(f"\nFrom step 100 to step 1,000 of one trace, memory changes by {growth:+.1f} MB.")


if __name__ == "__main__":
    main()
