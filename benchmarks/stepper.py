"""How long `%%steps` takes for a cell of 15 lines, page and all: python benchmarks/stepper.py"""

import statistics
import time

from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

CELL = """%%steps --fails
net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
x = torch.randn(2, 3)
target = torch.zeros(2, 2)
total = 0
for i in range(2):
    out = net(x)
    total = total + (out - target).square().mean()
first = x[0]
copy = x.clone()
copy += 1
total.backward(retain_graph=True)
first *= 2
for p in net.parameters():
    p.grad = None
total.backward()
"""


def main():
    shell = InteractiveShell.instance()
    shell.run_cell("%load_ext gradclinic\nimport torch\nfrom torch import nn")
    times = []
    for _ in range(8):
        start = time.perf_counter()
        with capture_output() as captured:
            shell.run_cell(CELL).raise_error()
        times.append(time.perf_counter() - start)
    steps = captured.outputs[0].data["text/html"].count('class="frame"')
    later = statistics.median(times[1:])
    print(f"{steps} steps: {times[0]:.2f} s the first time, and then {later:.2f} s.")


if __name__ == "__main__":
    main()
